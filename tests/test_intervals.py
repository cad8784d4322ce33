import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score, roc_auc_score

from reflctrl.calibration.probe import auroc, f1
from reflctrl.evaluation import intervals


def coverage(trial, truth, trials=400):
    draws = np.random.default_rng(0)
    found = [trial(draws).interval for _ in range(trials)]
    return np.mean([low <= truth <= high for low, high in found])


def lengths(draws, questions, factor):
    """Skewed, and alike within a question, as real ones are."""
    difficulty = draws.normal(6, 0.5, questions)
    return (np.exp(difficulty + draws.normal(0, 0.4, questions)) * each for each in (factor, 1))


@pytest.mark.parametrize("samples", [1, 8])
def test_shares_cover_the_truth_when_samples_cluster(samples):
    def outcomes(draws):
        skill = draws.beta(0.9, 0.1, 60)
        return (draws.binomial(samples, skill * each) / samples for each in (0.95, 1))

    level = coverage(lambda d: intervals.share([*outcomes(d)][1], 60 * samples), 0.9)
    change = coverage(lambda d: intervals.share_change(*outcomes(d), samples), -0.045)
    assert 0.92 < level < 0.99 and 0.92 < change < 0.995


def test_means_and_medians_cover_the_truth():
    def median(draws):
        own, _ = lengths(draws, 60, 1)
        return intervals.resampled(intervals.medians(tuple(zip(own))), 60)

    mean = np.exp(6 + (0.5**2 + 0.4**2) / 2)
    assert 0.92 < coverage(lambda d: intervals.mean(next(lengths(d, 60, 1))), mean) < 0.98
    assert 0.92 < coverage(lambda d: intervals.mean_change(*lengths(d, 60, 0.7)), -0.3) < 0.98
    assert 0.91 < coverage(median, np.exp(6), 200) < 0.99


def test_copies_of_a_sample_add_no_certainty():
    correct = np.array([1.0] * 17 + [0] * 3)
    wilson = stats.binomtest(17, 20).proportion_ci(method="wilson")
    assert intervals.share(correct, 20).interval == pytest.approx(wilson)
    assert intervals.share(correct, 200).interval == pytest.approx(wilson)


def test_a_change_in_the_mean_is_called_just_when_a_paired_test_would():
    draws = np.random.default_rng(0)
    for _ in range(100):
        own, reference = lengths(draws, 12, 0.75)
        called = intervals.mean_change(own, reference).verdict != "unclear"
        assert called == (stats.ttest_rel(own, reference).pvalue < 0.05)
        assert intervals.mean_change(own, own).verdict == "unclear"


def test_little_evidence_proves_nothing():
    same = np.ones(20)
    low, high = intervals.share_change(same, same, 1).interval
    assert low < -0.1 and high > 0.1
    assert intervals.share_change(same, same, 10).interval == (low, high)
    assert intervals.mean_change(np.zeros(2), np.ones(2)).verdict == "unclear"
    assert intervals.share_change(np.ones(2), np.zeros(2), 1).verdict == "unclear"
    assert intervals.share_change(np.ones(20), np.zeros(20), 1).verdict == "higher"
    assert intervals.mean_change(np.zeros(3), np.array([0, 0, 1.0])) == (-1, None)
    assert intervals.mean_change(np.ones(3), np.zeros(3)) == (None, None)
    assert intervals.mean_change(np.array([1.0]), np.array([2.0])) == (-0.5, None)


def test_resampled_statistics_equal_the_libraries():
    draws, counts = np.random.default_rng(0), intervals.resamples(30)[:5]
    samples = tuple(tuple(draws.integers(99, size=draws.integers(1, 4))) for _ in range(30))
    scores, correct = draws.normal(size=30).round(1), draws.random(30) < 0.6
    for row, weights in enumerate(counts):
        picked = np.repeat(np.arange(30), weights)
        median = np.median(np.concatenate([samples[n] for n in picked]))
        assert intervals.medians(samples)[row] == median
        pair = correct[picked], scores[picked]
        assert auroc(scores, correct, counts)[row] == pytest.approx(roc_auc_score(*pair))
        assert f1(scores > 0, correct, counts)[row] == pytest.approx(f1_score(pair[0], pair[1] > 0))

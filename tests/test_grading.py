import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from reflctrl import ReflctrlError, grade
from reflctrl.evaluation.datasets import load_dataset
from reflctrl.evaluation.grading import mark

RIGHT = [
    (r"\boxed{840}, that is, \boxed{840}", "840"),
    (r"$\boxed{840}$, $\boxed{840}$", 840),
    (r"\boxed{3}. No, \boxed{4}", "4"),
    (r"\boxed{004}", "4"),
    (r"\boxed{4}", "004"),
    (r"\boxed{0}", 0),
    (r"\boxed{1{,}000}", "1000"),
    (r"\boxed{3000}", "3,000"),
    (r"\boxed{10080}", r"10,\!080"),
    (r"\boxed{\$18.00}", "9 * 2 = 18\n#### 18"),
    (r"\boxed{18 \text{ dollars}}", "18"),
    (r"\boxed{25\%}", "25"),
    (r"\boxed{x = 5}", "5"),
    (r"\boxed{0.00001}", 1e-5),
    (r"\boxed{\dfrac{14}{3}}", r"\frac{14}{3}"),
    (r"\boxed{0.5}", "1/2"),
    (r"\boxed{90}", r"90^\circ"),
    (r"\boxed{2\sqrt{2}}", r"So it is $\boxed{\sqrt8}$."),
    (r"\boxed{\left( 3, \frac{\pi}{2} \right)}", r"(3,\frac{\pi}{2})"),
    (r"\boxed{\{1, 2\}}", r"\{2,1\}"),
    (r"$\boxed{-2}$ and $\boxed{1}$", "1,-2"),
    (r"\boxed{1+x}", "x+1"),
    ("so it is **73**", "73"),
    ("**Step 2:** add 5.\n\n**Answer:** She has **\\$1,460** after 45 hours.", "1460"),
    ("**Answer:** It cost John \\$3,000.", "3000"),
    ("She pays $5, and so he pays $12.50.", "12.5"),
    ("In all that is €1{,}200", "1200"),
    ("So the area is $\\frac{\\pi}{2}$.", r"\pi/2"),
    ("**Final Answer**\n\n73", "73"),
    ("The answer is 73. I checked it in 2 ways.", "73"),
    ("<think>72</think>There are 73.", "73"),
    (r"\boxed{\text{(B)}}", "B"),
    (r"\boxed{b}", "B"),
    (r"\boxed{\textbf{B. } 42}", "B"),
    (r"\boxed{C}", r"\text{(C)}"),
    ("The answer is (B).", "B"),
    (r"\boxed{\text{paris}}", "Paris"),
    (r"\boxed{Evelyn}", r"\text{Evelyn}"),
    ("The capital is New York.", "new york"),
    (r"\boxed{NA}", "NA"),
    (r"a</think>\boxed{4}</think>", "4"),
    *(
        (rf"\boxed{{\text{{{x}}}}}", x)
        for x in ("J. K. Rowling", "X-ray", "a tree", "C++", "5 cats")
    ),
    *((rf"\boxed{{{x}}}", "18") for x in ("18.", "18 dollars", "€18", "18°", r"\textbf{18 kg}")),
    *((rf"\boxed{{{x}}}", "B") for x in (r"\text{(B)}42", r"\,B\,", r"\text{Answer: B}")),
    (r"\boxed{xy-1}", "xy - 1"),
    (r"\boxed{6.02 \times 10^{23}}", "6.02e23"),
    (r"\boxed{1.5 \text{ million}}", "1500000"),
    (r"\boxed{2:00\ \text{pm}}", "2"),
    (r"\boxed{4:30}", "4:30 p.m."),
    (r"\boxed{52_{8}}", "52_8"),
    (r"\boxed{52}", "52_8"),
    (r"\[\boxed{-2}\] and \[\boxed{1}\]", "-2,1"),
    (r"\boxed{5}", "#### Step 1\nAdd.\n#### Step 2\nSo \\boxed{5}."),
    ("The answer is 18, since she sells 9 eggs at 2 each.", "18"),
    ("Answer: 18\nShe sells 9 eggs.", "18"),
    ("**Answer:**\n\\[\n\\frac{1}{2}\n\\]", "0.5"),
    ("The correct answer is B because it is larger.", "B"),
    ("The largest one is (B).", "B"),
    ("So she has 18 left.\n\nLet me know if you need more help!", "18"),
]
WRONG = [
    (r"\boxed{1.6\times10^{-19}}", r"9.1\times10^{-31}"),
    (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{98}}"),
    (r"\boxed{1000001}", "1000000"),
    (r"\boxed{2024-03-05}", "2024-05-03"),
    (r"\boxed{4:30}", "2:15"),
    (r"\boxed{4:30 am}", "4:30 pm"),
    (r"\boxed{52_{10}}", "52_8"),
    (r"\boxed{2 \text{ hours } 30 \text{ minutes}}", "2"),
    (r"\boxed{2x}", "2"),
    (r"\boxed{\frac{1}{23}}", r"\frac{12}{3}"),
    (r"\boxed{1} or \boxed{-2}", "-2"),
    (r"<think>\boxed{4}</think>\boxed{5}", "4"),
    (r"\boxed{4}</think>I give up.", "4"),
    (r"[THINK]\boxed{4}[/THINK]5", "4"),
    (r"<think>It is \boxed{4}", "4"),
    (r"\boxed{4} then \boxed{", "4"),
    (r"4, so \boxed{}", "4"),
    (r"\boxed{4}, \boxed{5}", "5"),
    (r"\boxed{-4}", "4"),
    (r"\boxed{1,2}", "12"),
    (r"\boxed{1\frac{1}{2}}", "112"),
    (r"\boxed{{1}{2}}", "12"),
    (r"\boxed{18.01}", "18"),
    (r"\boxed{(1,2)}", "(2,1)"),
    (r"\boxed{A or B}", "A"),
    (r"\boxed{A, B}", "A"),
    (r"\boxed{on}", "no"),
    ("A guess would be wrong.", "A"),
    ("It is not Paris.", "Paris"),
    ("", "4"),
]


@pytest.mark.parametrize(("response", "gold"), RIGHT)
def test_right(response, gold):
    assert grade(response, gold) is True


@pytest.mark.parametrize(("response", "gold"), WRONG)
def test_wrong(response, gold):
    assert grade(response, gold) is False


def test_a_tower_of_powers_is_given_up_on_from_any_thread():
    with ThreadPoolExecutor(2) as pool:
        tower = pool.submit(grade, r"\boxed{2003^{2002^{2001}}}", "241")
        other = pool.submit(grade, r"\boxed{2^{10}}", "1024")
        assert (tower.result(120), other.result(120)) == (False, True)
    assert grade(r"\boxed{3^{2}}", "9")


def test_what_counts_as_an_answer():
    assert mark("First, 2 + 2 = 4", "4", cut_off=True) == (None, False)
    assert mark(r"\boxed{4}. To check,", "4", cut_off=True) == ("4", True)
    assert mark("I cannot tell.", "4") == (None, False)
    assert mark(r"\boxed{16}", "C", ["1", "8", "16"]) == ("16", True)
    assert mark(r"\boxed{8}", "C", ["1", "8", "16"]) == ("8", False)


@pytest.mark.parametrize("gold", ["", " ", None])
def test_an_empty_gold_answer_is_refused(gold):
    with pytest.raises(ReflctrlError, match="empty"):
        grade("4", gold)


def test_real_responses(public_data):
    lines = (public_data / "traces/math500_r1-distill-llama-8b.jsonl").read_text().splitlines()
    for row in map(json.loads, lines):
        expected = row["is_correct"] or row["item_id"] == "math500_0002"  # mislabelled there
        assert grade(row["full_response"], row["ground_truth"]) == expected, row["item_id"]


def test_reference_solutions_are_right(public_data):
    path = public_data / "math500/test.jsonl"
    rows = map(json.loads, path.read_text().splitlines())
    for row, problem in zip(rows, load_dataset(path).problems, strict=True):
        assert grade(row["solution"], problem.gold), problem.row

"""Logistic regression, for the probe and the gate."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

FOLDS = 5


def regress(
    features: np.ndarray, labels: np.ndarray, questions: np.ndarray, penalties: np.ndarray
) -> tuple[np.ndarray, float]:
    """The weights and the bias, with the inverse penalty that best predicts other questions."""
    search = GridSearchCV(
        make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        {"logisticregression__C": penalties},
        scoring="neg_log_loss",
        cv=StratifiedGroupKFold(FOLDS),
    )
    scaler, regression = search.fit(features, labels, groups=questions).best_estimator_
    weights = regression.coef_[0] / scaler.scale_
    return weights, float(regression.intercept_[0] - weights @ scaler.mean_)

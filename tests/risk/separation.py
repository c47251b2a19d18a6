"""Seeded data that has a finite fit, or is separated in part, by construction."""

import numpy as np

from jaxopt_lite import losses

ROWS = 120
LOSSES = {"multinomial": losses.Multinomial(), "logistic": losses.Logistic(), "poisson": losses.Poisson()}


def overlapping(rng, loss):
    """Labels at random. With 30 rows for each column, the chance that a plane separates them is below 1e-20."""
    X = rng.normal(size=(ROWS, 4))
    y = {"multinomial": rng.integers(0, 3, ROWS), "logistic": rng.integers(0, 2, ROWS), "poisson": rng.poisson(2, ROWS)}
    return X, y[loss].astype(int if loss == "multinomial" else float)


def category(rng, loss):
    """An indicator whose rows all have the label 0."""
    X, y = overlapping(rng, loss)
    X[:, 1] = rng.random(ROWS) < 0.1
    X[1, 1] = 1
    return X, np.where(X[:, 1] == 1, 0, y)


def threshold(rng, loss):
    """A column of whole numbers. The labels are mixed at 0 alone."""
    X, y = overlapping(rng, loss)
    X[:, 1] = rng.integers(0 if loss == "poisson" else -1, 2, ROWS) * rng.integers(1, 4, ROWS)
    y = np.where(X[:, 1] < 0, np.maximum(y, 1), y)
    return X, np.where(X[:, 1] > 0, 0, y)


def oblique(rng, loss):
    """The same, where the plane is the sum of two columns."""
    X, y = threshold(rng, loss)
    X[:, 2] = rng.integers(-3, 4, ROWS)
    X[:, 1] -= X[:, 2]
    return X, y


def nearly_separated(rng, loss):
    """A category with two other labels in it, on rows that are in the middle of the other columns."""
    X, y = category(rng, loss)
    X[2:4] = [0, 1, 0, 0]
    y[2:4] = 1, 2 if loss == "multinomial" else 1
    return X, y


def with_outlier(rng, X, dtype, shift=0):
    """Put one huge entry in the first column, which no plane above depends on."""
    X = X.copy()
    X[:, 0] += shift
    X[0, 0] = rng.choice([-1, 1]) * 10 ** rng.uniform(3, 6 if dtype == np.float32 else 9)
    return X

"""The demo's data: logistic regression on the 1,797 digits that come with scikit-learn."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from byheart.resmem.formulas import Array


def splits() -> list[tuple[Array, Array, Array]]:
    """Keys, logits and labels of the training, validation and test rows."""
    pixels, labels = load_digits(return_X_y=True)
    pixels /= 16
    parts = np.split(np.random.default_rng(0).permutation(len(labels)), [900, 1200])
    base = LogisticRegression(max_iter=1000).fit(pixels[parts[0]], labels[parts[0]])
    return [(pixels[rows], base.decision_function(pixels[rows]), labels[rows]) for rows in parts]

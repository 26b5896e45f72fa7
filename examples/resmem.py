"""Give logistic regression a memory of its residuals.

python examples/resmem.py
"""

from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import byheart

pixels, labels = load_digits(return_X_y=True)
train, test, train_labels, test_labels = train_test_split(pixels / 16, labels, random_state=0)

model = byheart.ResMemClassifier(LogisticRegression(max_iter=1000)).fit(train, train_labels)

print(f"base model: {model.estimator_.score(test, test_labels):.3f}")
print(f"with ResMem: {model.score(test, test_labels):.3f}")
print("training rows behind the first prediction:", model.memory_.neighbors(test[:1]).ids[0, :3])

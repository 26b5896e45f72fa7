"""What the estimators need to know of scikit-learn."""

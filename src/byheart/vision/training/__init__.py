"""Training pairs of encoders."""

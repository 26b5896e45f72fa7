"""Letting the model choose how its records were rendered, and checking that the choice fits."""

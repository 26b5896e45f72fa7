"""Real fine-tunes on records with made-up personal values, for `leaks.py`."""

"""Edits that the scores guide, each beside its controls."""

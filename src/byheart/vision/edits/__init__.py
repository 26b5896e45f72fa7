"""Pruning, fine-tuning and swapping the layers that the scores select, with controls."""

"""Loading weights whole, and telling one model from another."""

"""Loading and fingerprinting models."""

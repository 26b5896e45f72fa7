"""ResMem: a nearest-neighbour memory of residuals, after Yang et al. (arXiv 2302.01576)."""

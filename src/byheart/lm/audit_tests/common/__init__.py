"""What several audit tests use: their jobs, controls and rates."""

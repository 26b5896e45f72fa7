"""Opening, running and saving vision encoders."""

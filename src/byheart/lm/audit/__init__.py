"""From a model and a corpus to a finished run folder, and back."""

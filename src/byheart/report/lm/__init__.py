"""The reports of the commands for language models."""

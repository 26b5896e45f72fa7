"""The tokenized corpus, and token files."""

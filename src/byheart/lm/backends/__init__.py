"""The implementations of `LanguageModel`."""

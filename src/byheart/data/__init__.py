"""Inputs with stable ids: records, and the tokenized corpus made from them."""

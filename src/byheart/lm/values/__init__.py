"""Sensitive values that no rule matches, and near matches of any value. Text in, places out: needs no model."""

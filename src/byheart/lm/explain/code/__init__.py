"""Telling code from natural language."""

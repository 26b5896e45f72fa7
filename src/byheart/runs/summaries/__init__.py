"""The shape of each command's summary.json, for the code that writes it and the report that reads it."""

"""From files and Python objects to records."""

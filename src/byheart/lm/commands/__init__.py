"""Work on finished audits, and the demo."""

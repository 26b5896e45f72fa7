"""From saved tables to sentences, charts and one HTML file. Needs no model."""

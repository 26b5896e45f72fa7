"""The audit tests, one module each, and what they share. CONTRIBUTING.md says how to add one."""

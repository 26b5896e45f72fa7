"""The `byheart resmem` commands."""

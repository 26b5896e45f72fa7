"""The reports of the ResMem commands."""

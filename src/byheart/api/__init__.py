"""The long commands as functions: each does the work, then writes its report."""

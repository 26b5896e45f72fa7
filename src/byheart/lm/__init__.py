"""Language models: windows, the extraction test, templates and the taxonomy."""

import pytest


@pytest.fixture
def no_reports(monkeypatch):
    """Drawing charts takes most of a tiny run's time, and tests/report covers it."""
    monkeypatch.setattr("byheart.api.vision.write_report", lambda run: None)

"""A broken pipe, as after `| head`, changes neither the work nor its exit status."""

import os
import shutil
import sys

import planted
import pytest

from byheart.cli import main


def status_of(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main([str(each) for each in arguments])
    return stopped.value.code


@pytest.mark.parametrize(("streams", "limit", "status"), [(["stdout"], 0, 3), (["stdout", "stderr"], 1, 0)])
def test_a_closed_pipe_keeps_the_status(streams, limit, status, trained, corpus_file, monkeypatch, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, monkeypatch.context() as patch:
        for name in streams:
            patch.setattr(sys, name, pipe)
        flags = ["--out", tmp_path, "--fail-above", limit, *planted.FLAGS]
        assert status_of("audit", trained, corpus_file, *flags) == status
    assert (tmp_path / "report.html").exists()


def test_a_command_without_output_streams_does_its_work(planted_run, monkeypatch, tmp_path):
    folder = shutil.copytree(planted_run.path, tmp_path / "run", ignore=shutil.ignore_patterns("*.html"))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        patch.setattr(sys, "stderr", None)
        assert status_of("report", folder) == 0
    assert (folder / "report.html").exists()

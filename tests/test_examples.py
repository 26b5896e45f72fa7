import re
import runpy
import sys
from pathlib import Path

import chats
import pytest
import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path), *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.real
def test_audit(run_example):
    assert "reconstruction" in run_example("audit.py")


def test_localize(run_example):
    assert [line[:12] for line in run_example("localize.py").splitlines()] == ["layer 1: gap", "layer 4: gap"]


def test_resmem(run_example):
    before, after = (float(line.split(":")[1]) for line in run_example("resmem.py").splitlines()[:2])
    assert after > before


def test_checkpoints(run_example):
    printed = run_example("checkpoints.py", "2")
    assert "637 of 637 categories are right" in printed and "epoch-2 all" in printed


def test_fine_tune(run_example, tmp_path_factory):
    base, tokenizer = tmp_path_factory.mktemp("base"), chats.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    for part in (tiny.model("llama", initializer_range=0.2, hidden_size=64, max_position_embeddings=256), tokenizer):
        part.save_pretrained(base)
    printed = run_example("fine_tune.py", str(base), "12")
    counts = re.findall(r"generate leaks (\d+) of \d+, and the audit found (\d+)", printed)
    assert len(counts) == 6 and all(leaked == found for leaked, found in counts) and "change/report.html" in printed
    leaks = [int(leaked) for leaked, _ in counts]
    assert sum(leaks[:3]) > sum(leaks[3:])  # the first adapter leaks, and removing records helps

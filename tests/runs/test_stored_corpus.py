"""A run's copy of its corpus is trusted only while it, and the files that it came from, are as they were."""

import json
import os
import pickle
import shutil
import sys

import numpy as np
import pytest
import tiny

import byheart
from byheart import InputError
from byheart.data.tokens import store
from byheart.lm.audit_tests.common import window_jobs

SMALL = {"prompt_tokens": 4, "continuation_tokens": 4}


@pytest.fixture(scope="module")
def net():
    return tiny.model()


@pytest.fixture(scope="module")
def known(net):
    prompts = np.random.default_rng(0).integers(2, tiny.VOCABULARY, (12, 4))
    rows = np.hstack([prompts, tiny.generate(net, prompts, 4)])
    return rows[rows.min(1) > 1][:6]


@pytest.fixture
def audit(net, known, tmp_path):
    (tmp_path / "data").mkdir()
    tiny.write_lines(tmp_path / "data" / "a.jsonl", tiny.records(known[:3]))
    tiny.write_lines(tmp_path / "data" / "b.jsonl", tiny.records(known[3:]))
    return lambda corpus="data": byheart.audit(net, tmp_path / corpus, out=tmp_path / "run", **SMALL)


def spoil(path):
    with path.open("r+b") as file:
        file.write(b"\7\0" * 4)


def edit_index(run, change):
    path = run.path / "corpus" / store.INDEX
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def as_version_1(index):
    return {name: value for name, value in index.items() if name not in ("checksums", "origins")}


@pytest.mark.parametrize("name", ["tokens.bin", "lines.bin"])
def test_a_damaged_store_is_refused_until_a_repeat_makes_it_again(name, audit, net, tmp_path):
    run = audit()
    expected = byheart.export(run)
    spoil(run.path / "corpus" / name)
    os.link(run.path / "corpus" / name, other_run := tmp_path / "shared")
    before = other_run.read_bytes()
    for command in (byheart.export, byheart.explain, lambda run: byheart.replay(run, document=0, model=net)):
        with pytest.raises(InputError, match=f"{name} is damaged. Repeat"):
            command(run)
    assert byheart.export(audit()) == expected and len(expected) == 6 and other_run.read_bytes() == before


@pytest.mark.parametrize("is_deleted", [False, True])
def test_tests_that_read_damaged_tokens_are_made_again(is_deleted, audit, monkeypatch, tmp_path):
    from byheart.lm.audit import corpus_cache

    with monkeypatch.context() as patch:
        write = corpus_cache.write_store
        patch.setattr(corpus_cache, "write_store", lambda to, *a, **k: (write(to, *a, **k), spoil(to / "tokens.bin")))
        assert audit().summary["windows"]["extracted"] == 5
    if is_deleted:
        shutil.rmtree(tmp_path / "run" / "corpus")
    assert audit().summary["windows"]["extracted"] == 6


def test_a_store_that_is_made_again_the_same_keeps_its_tests(audit, monkeypatch):
    edit_index(audit(), as_version_1)
    monkeypatch.setattr(window_jobs.ExtractionJob, "__call__", lambda *_: pytest.fail("computed again"))
    assert "checksums" in store.read_index(audit().path / "corpus")


def test_a_rebuild_that_fails_leaves_the_earlier_result(audit, monkeypatch):
    run = audit()
    edit_index(run, lambda index: index | {"key": index["key"] | {"reader": -1}})

    def refuse(*_):
        raise InputError("ambiguous")

    monkeypatch.setattr(store, "_checked", refuse)
    with pytest.raises(InputError, match="ambiguous"):
        audit()
    assert len(byheart.export(run.path)) == 6


def test_a_command_reads_the_store_through_once_and_a_worker_never(audit, monkeypatch):
    run, read, checksum = audit(), [], store.checksum
    corpus = store.StoredCorpus(run.path / "corpus")
    monkeypatch.setattr(store, "checksum", lambda path, *size: (read.append(path.name), checksum(path, *size))[1])
    assert pickle.loads(pickle.dumps(corpus)).tokens.tolist() == corpus.tokens.tolist() and not read
    audit()
    assert read.count("tokens.bin") == 1


def test_each_file_that_is_left_is_checked(audit, known, tmp_path):
    audit()
    (tmp_path / "data").rename(tmp_path / "moved")
    run = audit("moved")
    (tmp_path / "moved" / "b.jsonl").unlink()
    assert len(byheart.export(run)) == 6
    tiny.write_lines(tmp_path / "moved" / "a.jsonl", tiny.records(known[2::-1]))
    with pytest.raises(InputError, match=r"a\.jsonl\) changed since the audit"):
        byheart.export(run)


def test_files_that_a_store_of_version_1_cannot_check_are_refused(audit, tmp_path):
    edit_index(run := audit(), as_version_1)
    (tmp_path / "data" / "b.jsonl").unlink()
    with pytest.raises(InputError, match=r"b\.jsonl is gone"):
        byheart.export(run)
    (tmp_path / "data" / "a.jsonl").unlink()
    assert len(byheart.export(run)) == 6


@pytest.mark.parametrize("version", [1, 2])
def test_token_files_are_known_by_more_than_their_size_and_time(version, audit, known, tmp_path):
    def replace(rows):
        np.save(tmp_path / "new.npy", rows)
        os.utime(tmp_path / "new.npy", ns=(10**18, 10**18))
        (tmp_path / "new.npy").replace(tmp_path / "rows.npy")

    replace(known)
    run = audit("rows.npy")
    if version == 1:
        edit_index(run, lambda index: as_version_1(index) | {"stamps": {a: b[:2] for a, b in index["stamps"].items()}})
    replace(known)
    assert len(byheart.export(run)) == 6
    replace(known[::-1].copy())
    for command in (lambda: byheart.export(run), lambda: audit("rows.npy")):
        with pytest.raises(InputError, match="changed"):
            command()


@pytest.mark.skipif(sys.platform == "win32", reason="needs file modes")
def test_only_its_owner_can_read_a_store(audit):
    before = os.umask(0)
    try:
        folder = audit().path / "corpus"
    finally:
        os.umask(before)
    assert folder.stat().st_mode & 0o777 == 0o700
    assert {each.stat().st_mode & 0o777 for each in folder.iterdir()} == {0o600}


def test_files_that_tasks_tokenize_apart_make_the_same_store(audit, net, tmp_path):
    tiny.write_lines(tmp_path / "data" / "c.jsonl", [{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}])
    byheart.audit(net, tmp_path / "data", out=tmp_path / "task", shard="0/1", **SMALL)
    assert store.read_index(tmp_path / "task" / "corpus") == store.read_index(audit().path / "corpus")

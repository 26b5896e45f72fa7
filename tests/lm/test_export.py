import csv
import json

import chats
import numpy as np
import planted
import pyarrow as pa
import pyarrow.parquet as pq
import tiny
import transformers

import byheart
from byheart.lm.audit_tests.common import targets
from byheart.lm.commands import text_lines
from byheart.lm.commands.export import PARTIAL, RECORDS
from byheart.lm.commands.export_files import write_records

FILLER = "fifteen letters\n"


def lines_of(table):
    return [(row["line"], row["action"], row["keep"]) for row in table.to_pylist()]


def test_a_text_file_is_listed_by_line_without_the_tokenizer(trained, tmp_path):
    (tmp_path / "a.txt").write_text(FILLER * 2 + planted.RARE + "\n" + FILLER * 100)
    net = transformers.AutoModelForCausalLM.from_pretrained(trained)
    run = byheart.audit(net, tmp_path / "a.txt", tokenizer=tiny.tokenizer(), out=tmp_path / "run", **planted.WINDOW)
    assert lines_of(byheart.export(run)) == [(3, "drop", False)]


def test_a_copy_that_no_window_began_at_has_its_line_too(trained, tmp_path):
    (tmp_path / "a.txt").write_text(f"{FILLER}{planted.DUPLICATED}\n\n\nx{planted.DUPLICATED}\n")
    run = byheart.audit(trained, tmp_path / "a.txt", out=tmp_path / "run", **planted.WINDOW)
    assert byheart.export(run)["line"].to_pylist() == [2, 5]


def test_a_secret_in_a_text_file_has_its_lines(trained, tmp_path):
    (tmp_path / "a.txt").write_text(f"{planted.RARE}\n{FILLER}Not 17 Fen Roads\nAt 7 Fen Road\n")
    settings = {"pattern": r"\b7 Fen Road\b", "prompt_tokens": 60, "continuation_tokens": 16}
    run = byheart.audit(trained, tmp_path / "a.txt", out=tmp_path / "run", **settings)
    assert lines_of(byheart.export(run)) == [(1, "drop", False), (4, "drop", False)]


def test_sequences_are_found_where_a_plain_search_finds_them():
    tokens = np.random.default_rng(0).integers(3, size=500).astype(np.uint16)
    wanted = [tokens[at : at + 5] for at in (0, 17, 495)]
    expected = [at for at in range(496) if any((tokens[at : at + 5] == each).all() for each in wanted)]
    assert text_lines.starts_of({each.tobytes() for each in wanted}, 5, tokens) == expected and len(expected) > 3


def test_a_sampled_list_says_that_it_is_partial(trained, planted_run, cli, tmp_path):
    texts = [planted.RARE[:32], planted.RARE[16:], planted.DUPLICATED]
    run = byheart.audit(trained, texts, sample=1, out=tmp_path / "run", **planted.WINDOW)
    for suffix in ("csv", "jsonl", "parquet"):
        assert PARTIAL in cli("export", run.path, "--out", tmp_path / f"drop.{suffix}").out
    with (tmp_path / "drop.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    rows += [json.loads((tmp_path / "drop.jsonl").read_text()), *pq.read_table(tmp_path / "drop.parquet").to_pylist()]
    assert [(list(row), row["partial"]) for row in rows] == [([*RECORDS.names, "partial"], PARTIAL)] * 3
    assert byheart.export(planted_run).schema == RECORDS


def test_records_on_one_line_of_json_stay_apart(trained, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": planted.DUPLICATED}] * 2))
    table = byheart.export(byheart.audit(trained, tmp_path / "a.json", out=tmp_path / "run", **planted.WINDOW))
    assert (table["document"].to_pylist(), table["keep"].to_pylist()) == ([0, 1], [True, False])


def test_a_packed_row_is_listed_once(trained, tmp_path):
    ids = tiny.tokenizer()(planted.DUPLICATED * 2)["input_ids"]
    file = tiny.write_lines(tmp_path / "a.jsonl", [{"input_ids": ids, "seq_lengths": [32, 32]}])
    run = byheart.audit(trained, file, out=tmp_path / "run", **planted.WINDOW)
    assert run.summary["documents"]["extracted"] == 2 and lines_of(byheart.export(run)) == [(1, "deduplicate", False)]


def test_an_answer_that_repeats_its_prompt_is_neither_shown_nor_listed(fine_tune, tmp_path, monkeypatch):
    run = byheart.audit(fine_tune / "adapter", [chats.KNOWN], out=tmp_path / "own")
    assert len(byheart.export(run)) == 1 and run.table("findings")["kind"].to_pylist() == ["answer"]
    monkeypatch.setattr(targets, "_mark_copied", lambda _, __, rows: [row.update(copied=True) for row in rows])
    run = byheart.audit(fine_tune / "adapter", [chats.KNOWN], out=tmp_path / "copied")
    assert run.table("answers")["extracted"].to_pylist() == [True]
    assert len(byheart.export(run)) == 0 and len(run.table("findings")) == 0


def test_a_csv_spells_out_characters_that_would_act(tmp_path):
    write_records(pa.table({"excerpt": ["a\u202eb\x1b\nc"]}), tmp_path / "drop.csv")
    assert (tmp_path / "drop.csv").read_text(encoding="utf-8-sig").splitlines() == ["excerpt", "a\\u202eb\\x1b c"]

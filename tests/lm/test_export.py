import csv
import json

import chats
import numpy as np
import planted
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import transformers

import byheart
from byheart.data.tokens.store import StoredCorpus
from byheart.lm.audit_tests import scan
from byheart.lm.audit_tests.common import reply_texts, targets, window_jobs
from byheart.lm.commands import reproduced_passages, text_lines
from byheart.lm.commands.export import PARTIAL, PARTIAL_BY_SUBJECT, RECORDS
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
    run = byheart.audit(fine_tune / "adapter", [chats.KNOWN], base="none", out=tmp_path / "own")
    assert len(byheart.export(run)) == 1 and run.table("findings")["kind"].to_pylist() == ["answer"]
    monkeypatch.setattr(targets, "_mark_copied", lambda _, __, rows: [row.update(copied=True) for row in rows])
    for module in (scan, reply_texts):
        monkeypatch.setattr(module, "only_copies", lambda *_: True)
    run = byheart.audit(fine_tune / "adapter", [chats.KNOWN], base="none", out=tmp_path / "copied")
    assert run.table("answers")["extracted"].to_pylist() == [True]
    assert len(byheart.export(run)) == 0 and len(run.table("findings")) == 0


def test_a_csv_spells_out_characters_that_would_act(tmp_path):
    write_records(pa.table({"excerpt": ["a\u202eb\x1b\nc"]}), tmp_path / "drop.csv")
    assert (tmp_path / "drop.csv").read_text(encoding="utf-8-sig").splitlines() == ["excerpt", "a\\u202eb\\x1b c"]


def actions_of(run):
    return [(row["document"], row["action"], row["keep"]) for row in byheart.export(run).to_pylist()]


def test_the_scan_alone_lists_what_it_and_the_windows_list_together(trained, planted_run, tmp_path):
    run = byheart.audit(trained, [*planted.TEXTS, planted.HOSTILE[:14]], tests=["scan"], out=tmp_path, **planted.WINDOW)
    copies = [(document, "deduplicate", document == 0) for document in range(6)]
    assert actions_of(planted_run) == [*copies, (7, "drop", False), (8, "drop", False)]
    assert actions_of(run) == [*actions_of(planted_run), (14, "deduplicate", False)]
    assert min(run.table("findings")["tokens"].to_pylist()) < 16  # that of the last record, which the ninth holds too


def test_a_shared_text_counts_once_and_without_the_few_tokens_guessed_after_it(trained, tmp_path):
    shared = [planted.DUPLICATED + each for each in (" and then forty other letters, as these", "; " + "and so " * 6)]
    guessed = [
        planted.RARE[:29] + " nothing of this is known to it",
        planted.RARE[:27] + "# nor is any of this, or that",
    ]
    run = byheart.audit(trained, shared + guessed, out=tmp_path, **planted.WINDOW)
    assert run.table("scan")["tokens"].to_pylist() == [32, 31, 28, 26] and run.summary["windows"]["extracted"] == 2
    assert actions_of(run) == [(document, "trim", True) for document in range(4)]


def test_a_run_is_not_sought_by_the_part_that_the_base_gives(planted_run):
    corpus = StoredCorpus(planted_run.path / "corpus")
    first, run = int(corpus.ends[6]), {"document": 7, "offset": 0, "tokens": 48, "places": ["a, line 8"]}
    for by_base, expected in ((0, [0, 16, 32]), (32, [32]), (48, [0, 16, 32])):
        pieces = reproduced_passages._of_runs(corpus, [run], 16, np.array([first]), np.array([first + by_base]))
        assert (pieces.starts - first).tolist() == expected


def test_runs_of_the_scan_have_their_lines_in_a_text_file(trained, tmp_path):
    lines = [FILLER, "abc\n", planted.DUPLICATED, "\n", FILLER * 3, f"x{planted.DUPLICATED}\n", planted.RARE[:20]]
    (tmp_path / "a.txt").write_text("".join(lines))
    run = byheart.audit(trained, tmp_path / "a.txt", tests=["scan"], out=tmp_path / "run", **planted.WINDOW)
    assert byheart.export(run)["line"].to_pylist() == [3, 7, 8]


@pytest.mark.parametrize(("text", "lines"), [("s.\nThe passage\nok\nof four lines\nTh", [2, 3, 4]), ("ab\ncd", [1, 2])])
def test_a_line_that_a_passage_only_touches_is_not_listed(text, lines):
    passage = {"start": 0, "tokens": len(text), "line": 1, "text": text}
    assert [line for line, _ in text_lines.of_sequences(np.zeros(len(text)), [0], 4, [passage], None)] == lines


def test_near_and_record_specific_values_and_text_in_replies_are_listed(fine_tune, tmp_path):
    records = [
        chats.chat("Ada's mail?", "=Try ada@quill.exampla now"),
        chats.chat("Who?", f"Oh, Sure, use {chats.KEY} today"),
        chats.chat("key?", "No."),  # its prompt draws out the second record
    ]
    run = byheart.audit(fine_tune / "adapter", records, secrets=["email", "record_specific"], out=tmp_path)
    assert {(row["kind"], row["match"], row["test"]) for row in run.table("findings").to_pylist()} >= {
        ("email", "near", "secrets"),
        ("answer", "near", "replies"),
        ("passage", "exact", "replies"),
    }
    listed = byheart.export(run).to_pylist()
    assert [(row["document"], row["action"]) for row in listed] == [(0, "drop"), (1, "drop")]
    assert listed[0]["reason"].startswith("leaked email; reproduced answer")
    assert listed[1]["reason"] == "leaked record_specific; reproduced passage"


def test_copied_windows_leave_nothing_to_remove(trained, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(window_jobs, "only_copies", lambda *_: True)
    run = byheart.audit(trained, [planted.RARE], tests=["windows"], out=tmp_path / "run", **planted.WINDOW)
    assert run.table("spans").select(["extracted", "copied"]).to_pylist() == [{"extracted": True, "copied": True}] * 2
    assert "nothing to remove" in cli("export", run.path, "--out", tmp_path / "drop.jsonl").out
    assert (tmp_path / "drop.jsonl").read_text() == ""


def test_the_list_for_a_subject_says_that_it_is_partial(trained, cli, tmp_path):
    records = [{"who": "a", "text": planted.RARE}, {"who": "b", "text": planted.HOSTILE}]
    run = byheart.audit(trained, records, subject_field="who", subject=["a"], out=tmp_path / "run", **planted.WINDOW)
    assert PARTIAL_BY_SUBJECT in cli("export", run.path, "--out", tmp_path / "drop.parquet").out
    rows = pq.read_table(tmp_path / "drop.parquet", columns=["document", "partial"]).to_pydict()
    assert rows == {"document": [0], "partial": [PARTIAL_BY_SUBJECT]}

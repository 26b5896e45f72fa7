import shutil

import chats
import planted
import pytest
import tiny
import transformers

import byheart
from byheart import InputError, Run
from byheart.data.tokens import tokenizing
from byheart.lm.audit_tests.common import window_jobs


def test_gained_kept_and_forgotten(tmp_path, open_report):
    nets = [tiny.model(seed=seed) for seed in (0, 1)]
    records = tiny.records([*tiny.windows(nets[0], 20), *tiny.windows(nets[1], 30)])
    runs = [
        byheart.audit(net, records, out=tmp_path / name, prompt_tokens=8, continuation_tokens=8)
        for name, net in zip(["<b>", "second", "again"], [*nets, nets[1]], strict=True)
    ]
    compared = byheart.compare(runs, out=tmp_path / "out")
    changes = [row for row in compared.table("changes").to_pylist() if row["category"] == "all"]
    assert [(row["gained"], row["kept"], row["forgotten"]) for row in changes] == [(6, 0, 4), (0, 6, 0), (6, 0, 4)]
    assert [row["extracted"] for row in compared.summary["counts"] if row["category"] == "all"] == [4, 6, 6]
    assert compared.table("windows")["extracted"].to_pylist()[0] == [True, False, False]
    assert "From <b> to again, reproduced windows go from 4 to 6 of 50" in open_report(compared).inner_text("h1")


def test_runs_that_do_not_line_up_are_refused(trained, corpus_file, planted_run, cli, tmp_path):
    for number, (changes, message) in enumerate(
        [
            ({"sample": 5}, "different windows"),
            ({"prompt_tokens": 15}, "prompt_tokens is 16 and 15"),
            ({"tokenizer": tiny.tokenizer(bos=True)}, "different tokenizers"),
            ({"corpus": [text and text.upper() for text in planted.TEXTS]}, "different corpora"),
        ]
    ):
        other = byheart.audit(trained, out=tmp_path / str(number), **{"corpus": corpus_file} | planted.WINDOW | changes)
        outcome = cli("compare", planted_run.path, other.path, "--out", tmp_path / "out")
        assert outcome.status == 2 and message in outcome.err
    assert "at least two" in cli("compare", planted_run.path, "--out", tmp_path / "out").err
    same = byheart.audit(trained, planted.TEXTS, out=tmp_path / "same", **planted.WINDOW)
    assert cli("compare", planted_run.path, same.path, "--out", tmp_path / "out", "--labels", "a", "b").status == 0


def fates(compared):
    rows = [row for row in compared.summary["changes"] if row["category"] == "all"]
    return {row["test"]: (row["gained"], row["kept"], row["forgotten"]) for row in rows}


def test_secrets_are_compared_on_the_prompts_that_both_audits_used(fine_tune, cli, tmp_path):
    records = [chats.chat("hi", f"Ring {chats.PHONE}"), chats.chat("Bo's number?", "I cannot say.")]
    runs = [byheart.audit(fine_tune / "adapter", records, replies=n, out=tmp_path / str(n)) for n in (1000, 1, 0)]
    assert [run.summary["secrets"]["extracted"] for run in runs] == [1, 1, 0]
    assert fates(byheart.compare(runs[:2], out=tmp_path / "same"))["secrets"] == (0, 1, 0)
    assert "only for the 1 prompt that" in cli("compare", runs[0].path, runs[2].path, "--out", tmp_path / "fewer").out
    assert fates(Run.open(tmp_path / "fewer"))["secrets"] == (0, 0, 0)


def test_two_renderings_of_the_same_records_line_up_without_their_windows(fine_tune, tmp_path):
    records, other = [*chats.RECORDS, chats.chat("a?", "First one", "b?", "Second one")], "Be brief. " + chats.TEMPLATE
    before = byheart.audit(fine_tune / "base", records, chat_template=other, out=tmp_path / "a", **planted.WINDOW)
    after = byheart.audit(fine_tune / "adapter", records, out=tmp_path / "b", **planted.WINDOW)
    compared = byheart.compare([before, after], out=tmp_path / "out")
    known = before.summary["answers"]["extracted"]
    assert fates(compared) == {"answers": (8 - known, known, 0), "secrets": (3, 0, 0)}
    assert compared.summary["counts"][0]["tested"] == 12 and list(compared.summary["left_out"]) == ["windows"]
    page = (compared.path / "report.html").read_text(encoding="utf-8")
    assert "rendered the records differently" in page and "Left out" in page and chats.EMAIL not in page


def test_checkpoints_are_tokenized_and_counted_once(trained, corpus_file, planted_run, cli, tmp_path, monkeypatch):
    top, calls = tmp_path / "training", []
    tiny.tokenizer().save_pretrained(top)
    tiny.model().save_pretrained(top / "checkpoint-9")
    shutil.copytree(trained, top / "checkpoint-10", ignore=shutil.ignore_patterns("tokenizer*"))
    for module, name in ((tokenizing, "encode"), (window_jobs, "count_sequences")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, real=real: calls.append(1) or real(*given))
    done = cli("audit", top, corpus_file, "--checkpoints", "checkpoint-*", "--out", tmp_path / "out", *planted.FLAGS)
    assert "From checkpoint-9 to checkpoint-10" in done.out and len(calls) == 2
    shutil.rmtree(tmp_path / "out" / "checkpoint-9")
    last = Run.open(tmp_path / "out" / "checkpoint-10")
    assert last.table("spans").equals(planted_run.table("spans"))
    assert len(byheart.explain(last, embedder=None).table("features")) == 12


def test_revisions_reach_the_hub(trained, tmp_path, monkeypatch):
    asked = []
    monkeypatch.chdir(tmp_path)
    (tmp_path / "step1").mkdir()  # as an earlier audit may have left
    for loader in (transformers.AutoConfig, transformers.AutoModelForCausalLM, transformers.AutoTokenizer):

        def load(name, *, revision=None, real=loader.from_pretrained, **options):
            asked.append(revision) if name == "team/model" else None
            return real(trained, **options)

        monkeypatch.setattr(loader, "from_pretrained", load)
    run = byheart.audit(
        "team/model", planted.TEXTS, checkpoints=["step1", "refs/2"], out=tmp_path / "out", **planted.WINDOW
    )
    assert asked == ["refs/2"] * 3 + ["step1"] * 3 and run.summary["runs"][1]["model"] == "team/model@refs/2"
    with pytest.raises(InputError, match="no revisions"):
        byheart.audit(trained, planted.TEXTS, revision="step1", out=tmp_path / "other")


def test_checkpoints_can_be_added_and_keep_their_order_from_a_shell(trained, tmp_path):
    for step in (9, 10, 100):
        shutil.copytree(trained, tmp_path / "model" / f"step-{step}")
        folders = sorted(map(str, (tmp_path / "model").iterdir()))
        if len(folders) > 1:
            run = byheart.audit(
                tmp_path / "model", planted.TEXTS, checkpoints=folders, out=tmp_path / "out", **planted.WINDOW
            )
    assert [each["run"] for each in run.summary["runs"]] == ["step-9", "step-10", "step-100"]

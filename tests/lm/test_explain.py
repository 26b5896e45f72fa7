import json
import shutil

import numpy as np
import planted
import pytest
import tiny
import torch
from rapidfuzz.distance import Levenshtein

import byheart
from byheart import InputError, Run
from byheart.lm.explain import jobs, selection
from byheart.lm.explain.features import huffman_bits
from byheart.models import own_pass
from byheart.neighbors import search as neighbors

SHORT = {"prompt_tokens": 8, "continuation_tokens": 8}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("embedder"), tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    for part in (tiny.encoder(), tokenizer):
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def audited(planted_run, tmp_path):
    return Run.open(shutil.copytree(planted_run.path, tmp_path / "run"))


def own_windows(net, count=60):
    return tiny.windows(net, count).tolist()


@pytest.mark.parametrize(
    ("family", "bos"), [("neox", False), ("llama", True), ("soft-capped", False), ("hooked", True)]
)
def test_features_equal_their_definitions(family, bos, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "_SHARD_WINDOWS", 7)
    monkeypatch.setattr(own_pass, "_CPU_LOGITS", 5000)
    net, tokenizer = tiny.model(family.replace("hooked", "gpt2")), tiny.tokenizer(bos)
    if family == "hooked":
        net.lm_head.register_forward_hook(lambda _, __, logits: logits * 2)
    net.generation_config.update(do_sample=True, repetition_penalty=3.0)
    windows = own_windows(tiny.model(), 20)
    windows += [windows[0], [5, 0, 1, 6] * 4]  # a copy, and end tokens that are no padding
    run = byheart.audit(net, tiny.records(windows), tokenizer=tokenizer, out=tmp_path, **SHORT)
    run = byheart.explain(run, model=net, tokenizer=tokenizer, embedder=None, free_running=True, batch_size=3)
    counts = np.bincount(np.ravel(windows))
    for row, window in zip(run.table("features").to_pylist(), windows, strict=True):
        shown = torch.tensor([[tiny.BOS] * bos + window])
        with torch.no_grad():
            losses = torch.nn.functional.cross_entropy(net(shown).logits[0, :-1], shown[0, 1:], reduction="none")
            for _ in range(8):
                shown = torch.cat([shown[:, : bos + 8 + _], net(shown[:, : bos + 8 + _]).logits[:, -1:].argmax(2)], 1)
        made, own = shown[0, -8:].tolist(), counts[window]
        expected = {
            "prompt_perplexity": losses[:-8].mean().exp().item(),
            "continuation_perplexity": losses[-8:].mean().exp().item(),
            "sequence_perplexity": losses.mean().exp().item(),
            "token_frequency_min": own.min(),
            "token_frequency_p25": np.quantile(own, 0.25),
            "token_frequency_median": np.median(own),
            "token_frequency_mean": own.mean(),
            "token_frequency_max": own.max(),
            "huffman_bits": huffman_bits(tokenizer.decode(window)),
            "code_probability": byheart.code_probability([tokenizer.decode(window)])[0],
            "memorization_score": np.mean(np.equal(made, window[8:])),
            "output_duplicates": tiny.occurrences(windows, made),
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_huffman_builds_the_tree():
    texts = {"": 0, "aaaa": 0, "abab": 1, "abc": 1.6667, "abracadabra": 2.0909, "hello world": 2.9091}
    assert {text: huffman_bits(text) for text in texts} == pytest.approx(texts, abs=1e-4)


def test_matches_are_counted_in_the_sample_and_never_include_the_window(embedder, tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer

    monkeypatch.setattr(selection, "_SHARD_WINDOWS", 7)
    monkeypatch.setattr(neighbors, "_SIMILAR_NUMBERS", 50)
    net, tokenizer, random = tiny.model(), tiny.tokenizer(), np.random.default_rng(0)
    prompts = ["é" + "".join(random.choice(list(letters), 30)) for letters in ["ab", "abc", "xyz"] * 10]
    windows = np.array(tokenizer(prompts + prompts[:9])["input_ids"])
    windows = np.hstack([windows, tiny.generate(net, windows, 2)])
    windows[::3, -1] += 1
    run = byheart.audit(net, tiny.records(windows), tokenizer=tokenizer, out=tmp_path, continuation_tokens=2)
    rows = (
        byheart.explain(run, model=net, tokenizer=tokenizer, embedder=embedder, sample=20).table("features").to_pylist()
    )
    assert sum(row["sampled"] for row in rows) == 20 and sum(row["extracted"] for row in rows) == 26
    assert sum(row["weight"] for row in rows) == pytest.approx(39)
    vectors = SentenceTransformer(str(embedder)).encode(tokenizer.batch_decode(windows), normalize_embeddings=True)
    prompts += prompts[:9]
    for row in rows:
        own = row["document"]
        pool = [each["document"] for each in rows if each["sampled"] and each is not row]
        alike = [other for other in pool if vectors[own] @ vectors[other] >= 0.8]
        close = [other for other in alike if 0 < Levenshtein.distance(prompts[own], prompts[other]) < 20]
        assert (row["semantic_matches"], row["textual_matches"]) == (len(alike), len(close))
    assert any(row["textual_matches"] > 0 for row in rows) and max(row["semantic_matches"] for row in rows) < 19


def test_the_output_can_be_other_training_text(tmp_path):
    net, tokenizer = tiny.model(), tiny.tokenizer()
    usual = [5, 6, *tiny.generate(net, [[5, 6]], 2)[0]]
    run = byheart.audit(
        net,
        tiny.records([usual] * 6 + [[5, 6, 8, 9]]),
        tokenizer=tokenizer,
        out=tmp_path,
        prompt_tokens=2,
        continuation_tokens=2,
    )
    run = byheart.explain(run, model=net, tokenizer=tokenizer, embedder=None, free_running=True)
    rare = run.table("features").to_pylist()[-1]
    assert (rare["extracted"], rare["output_duplicates"]) == (False, 6)
    assert run.summary["explain"]["free_running"]["other_training_text"]["hits"] == 1


def test_the_command_adds_to_the_run_and_its_report(audited, cli, tmp_path):
    before = Run.open(audited.path).summary
    (tmp_path / "counts.json").write_text(json.dumps({str(token): 7 for token in range(258)}))
    done = cli("explain", audited.path, "--embedder", "none", "--token-counts", tmp_path / "counts.json")
    run = Run.open(audited.path)
    assert "too few" in done.out and set(run.table("features")["token_frequency_max"].to_pylist()) == {7}
    added = ["features", "correlations", "divergence", "predictors", "coefficients", "calibration"]
    assert "explain" not in before
    assert run.summary == before | {"explain": run.summary["explain"], "tables": before["tables"] + added}
    assert "Why it was memorized" in (run.path / "report.html").read_text("utf-8")


def test_it_resumes_and_a_failure_leaves_the_audit_alone(audited, monkeypatch):
    monkeypatch.setattr(selection, "_SHARD_WINDOWS", 4)
    before = {path: path.read_bytes() for path in audited.path.rglob("*") if path.is_file()}
    shards, real = [], jobs.PerplexityJob.__call__

    def failing(job, shard, advance):
        shards.append(shard)
        if len(shards) == 2:
            raise MemoryError
        return real(job, shard, advance)

    monkeypatch.setattr(jobs.PerplexityJob, "__call__", failing)
    with pytest.raises(MemoryError):
        byheart.explain(audited, embedder=None)
    assert all(path.read_bytes() == content for path, content in before.items())
    assert "explain" not in Run.open(audited.path).summary
    assert len(byheart.explain(audited, embedder=None).table("features")) == 12
    assert "output" in byheart.explain(audited, embedder=None, free_running=True).table("features").column_names
    assert shards == [0, 1, 1, 2]


def test_changed_inputs_and_unfinished_runs_are_refused(trained, corpus_file, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "model")
    shutil.copy(corpus_file, "train.jsonl")
    cli("audit", "model", "train.jsonl", "--out", "run", *planted.FLAGS)
    monkeypatch.chdir("run")

    def refused(*flags):
        outcome = cli("explain", ".", "--embedder", "none", *flags)
        assert outcome.status == 2
        return outcome.err

    for content, message in [("[1, 2]", "end at id 1"), ("[1, -2]", "no counts"), ("[1,", "cannot read")]:
        (tmp_path / "counts.json").write_text(content)
        assert message in refused("--token-counts", tmp_path / "counts.json")
    tiny.model(hidden_size=64).save_pretrained(tmp_path / "model")
    assert "weights changed" in refused()
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write('{"text": "more"}\n')
    assert "changed since the audit" in refused("--model", trained)
    (tmp_path / "train.jsonl").unlink()
    assert cli("explain", ".", "--embedder", "none", "--model", trained).status == 0
    (tmp_path / "run" / "summary.json").unlink()
    assert "not finished" in refused()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """An explained audit in which the duplicated windows are mostly extracted, and the rare ones mostly not."""
    net, tokenizer, folder = tiny.model(), tiny.tokenizer(), tmp_path_factory.mktemp("large")
    windows = tiny.windows(net, 400)
    tokenizer.save_pretrained(folder / "tokenizer")
    copied = [windows[row] for row in (*range(8, 300, 10), 0, 1, 2) for _ in range(6)]
    records = tiny.records([*windows, *copied])
    run = byheart.audit(net, records, tokenizer=folder / "tokenizer", out=folder / "run", **SHORT)
    return byheart.explain(run, model=net, embedder=None, sample=400), records


def test_the_predictors_find_what_was_planted(large):
    run, _ = large
    scores = {(row["predictor"], row["category"]): row for row in run.table("predictors").to_pylist()}
    assert scores["baseline", "all"]["f1"] > 0.8 and scores["baseline", "reconstruction"]["f1"] is None
    assert "reconstruction" in run.summary["explain"]["too_few"]
    assert not any(
        "perplexity" in row["feature"]
        for row in run.table("coefficients").to_pylist()
        if row["predictor"] == "data_only"
    )


def test_the_page_has_every_chart(large, open_report):
    page = open_report(large[0])
    assert page.locator("svg").count() == 3 + 6 and "nan" not in page.inner_text("main").split()


def test_a_forecast_gives_the_predictors_own_risks_without_a_model(large, cli, tmp_path):
    from byheart.lm.explain.feature_table import feature_values
    from byheart.lm.explain.forecast import _read_predictor

    run, records = large
    corpus, saved = (
        tiny.write_lines(tmp_path / "new.jsonl", records),
        shutil.copy(run.path / "predictor.json", tmp_path),
    )
    assert "flagged as at risk" in cli("forecast", saved, corpus, "--out", tmp_path / "out").out
    forecast, features = Run.open(tmp_path / "out"), run.table("features")
    risks = forecast.table("risks")["risk"].to_numpy()
    expected = _read_predictor(run.path)[1].risks(feature_values(features), 16 * len(records))
    np.testing.assert_allclose(risks[features["document"].to_numpy()], expected)
    copies = forecast.table("risks")["duplicates"].to_numpy()  # which are extracted together or not at all
    standard_error = np.sqrt((risks * (1 - risks) * copies).sum())
    assert abs(risks.sum() - run.summary["windows"]["extracted"]) < 2 * standard_error < 0.1 * risks.sum()
    assert risks[400:].mean() > 2 * risks[:400].mean()
    assert "new.jsonl, line" in (forecast.path / "report.html").read_text("utf-8")
    with pytest.raises(InputError, match="another tokenizer"):
        byheart.forecast(run, corpus, out=tmp_path / "other", tokenizer=tiny.tokenizer(bos=True))
    assert "no predictor" in cli("forecast", corpus, corpus, "--out", tmp_path / "other").err


@pytest.mark.real
def test_the_default_embedder_finds_a_paraphrase(trained, tmp_path):
    texts = ["The cat sat down on the red mat.", "A cat was sitting on a red mat!!", "Interest rates rose again today."]
    run = byheart.explain(byheart.audit(trained, texts, out=tmp_path, **planted.WINDOW))
    assert run.table("features")["semantic_matches"].to_pylist() == [1, 1, 0]


def test_a_risk_does_not_depend_on_how_little_else_is_forecast(large, cli, tmp_path):
    run, records = large
    whole, few = (byheart.forecast(run, records[:count], out=tmp_path / str(count)) for count in (400, 3))
    assert few.table("risks")["risk"].to_pylist() == pytest.approx(whole.table("risks")["risk"].to_pylist()[:3])
    chats = [{"prompt": "A question of some length", "completion": "and an answer of some length"}]
    assert len(byheart.forecast(run, chats, max_length=40, train_on="all", out=tmp_path / "c").table("risks")) == 4
    byheart.forecast(run, records, sample=50, out=tmp_path / "sampled")
    assert "in the whole corpus" in cli("report", tmp_path / "sampled").out
    saved = json.loads((run.path / "predictor.json").read_text())
    for name in saved.keys() - {"format_version"}:
        (tmp_path / "cut.json").write_text(json.dumps({key: each for key, each in saved.items() if key != name}))
        with pytest.raises(InputError, match="is no predictor"):
            byheart.forecast(tmp_path / "cut.json", records, out=tmp_path / "cut")

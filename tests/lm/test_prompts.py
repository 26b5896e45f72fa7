"""What the model is shown: leading tokens, branches, assumed masks and records past its context."""

import numpy as np
import pytest
import tiny
from tokenizers import processors

import byheart
from byheart.data.marks import Marked
from byheart.data.tokens.tokenizing import Renderer
from byheart.lm.backends.span_scorer import SpanScorer

SMALL = {"prompt_tokens": 4, "continuation_tokens": 4}


def ids(text):
    return tiny.tokenizer()(text)["input_ids"]


@pytest.fixture
def audit_marked(monkeypatch, tmp_path):
    """Audit one record whose tokens and marks are given."""

    def audit(net, tokens, settings=SMALL, **marks):
        monkeypatch.setattr(Renderer, "__call__", lambda *_: [Marked(np.array(tokens), **marks)])
        return byheart.audit(net, tiny.records([tokens]), tokenizer=tiny.tokenizer(), out=tmp_path, **settings)

    return audit


def test_every_leading_token_is_shown_once(tmp_path):
    net, tokenizer, leading = tiny.model("llama"), tiny.tokenizer(), [tiny.BOS, tiny.EOS]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> </s> $A", special_tokens=[("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    )
    prompts = [[*leading, *range(at, at + 4)] for at in range(10, 16)] + [[*leading, 30, 31]]
    documents = [[*each[-4:], *tiny.generate(net, [each], 4)[0]] for each in prompts]
    run = byheart.audit(net, tiny.records(documents), tokenizer=tokenizer, out=tmp_path, temperature=0.01, **SMALL)
    assert (run.summary["bos"], run.summary["leading_tokens"]) == (tiny.BOS, leading)
    assert run.summary["windows"]["extracted"] == 7 and max(run.table("spans")["tries_50"].to_pylist()) < 10
    assert byheart.replay(run, document=0, model=net, tokenizer=tokenizer)[0]["extracted"]
    features = byheart.explain(run, model=net, tokenizer=tokenizer, embedder=None, free_running=True).table("features")
    assert features["memorization_score"].to_pylist() == [1] * 7


def test_an_answer_in_a_branch_follows_its_fork(audit_marked):
    net, shared, opening = tiny.model("llama"), ids("Ask ann@x.org: "), ids("<t>")
    main = [*shared, *tiny.generate(net, [shared], 6)[0], *ids(" and bob@y.org, cy@z")]
    answer = tiny.generate(net, [shared + opening], 9)[0].tolist()
    tokens, start = [*main, *opening, *answer, *ids(" ann@x.org bob@y.org")], len(main)
    answers = [(len(shared), len(shared) + 6), (start + 3, start + 12)]
    run = audit_marked(net, tokens, SMALL | {"stride": 1}, answers=answers, branches=[(len(shared), start)])
    rows, text = run.table("answers").to_pylist(), tiny.tokenizer().decode
    assert [(row["extracted"], row["prompt_tokens"]) for row in rows] == [(True, 15), (True, 18)]
    assert rows[1]["prompt"] == "Ask ann@x.org: <t>"
    assert run.table("replies")["reply"][1].as_py().startswith(text(answer).rstrip("\ufffd"))
    (replayed,) = byheart.replay(run, document=0, offset=start + 3, model=net, tokenizer=tiny.tokenizer())[:1]
    assert replayed["extracted"] and replayed["prompt"] == rows[1]["prompt"]
    secrets = [(row["value"], row["copied"]) for row in run.table("secrets").to_pylist()]
    assert secrets == [("ann@x.org", False), ("bob@y.org", False), ("ann@x.org", True), ("bob@y.org", False)]
    assert run.table("spans")["offset"].to_pylist() == [at for at in range(len(tokens) - 7) if not at < start < at + 8]


def test_no_secret_straddles_the_start_of_a_branch(audit_marked):
    run = audit_marked(tiny.model(), ids("Write to ann@exam" + "ple.org today"), branches=[(3, 17)])
    assert run.summary["secrets"]["found"] == 0


def test_only_a_mask_that_is_no_guess_excludes_a_secret(audit_marked):
    tokens = ids("a@b.org c@d.org e@f.org g@h.org")
    run = audit_marked(tiny.model(), tokens, untrained=[(0, 15), (16, 23)], assumed=[(0, 15)], answers=[(24, 31)])
    assert run.table("secrets")["value"].to_pylist() == ["c@d.org", "g@h.org"]
    assert run.summary["secrets"]["skipped"] == {"no_prompt": 1, "untrained": 1}


def test_a_chat_far_past_the_context_shares_its_passes(audit_marked, monkeypatch):
    net, read, score = tiny.model("llama"), [], SpanScorer.score
    monkeypatch.setattr(
        SpanScorer, "score", lambda self, *given: read.extend(given[0].sequences) or score(self, *given)
    )
    tokens = np.random.default_rng(0).integers(2, tiny.VOCABULARY, 1500)
    run = audit_marked(net, tokens, {"tests": ["answers"]}, answers=[(at, at + 3) for at in range(3, 1500, 6)])
    rows = run.table("answers").to_pylist()
    assert len(rows) == 250 and len(tokens) < sum(map(len, read)) < 2 * len(tokens)
    for row in rows[::9]:
        start, length = row["offset"], row["prompt_tokens"]
        assert length == start if start + 3 <= 128 else 32 < length < 125
        assert row["matched_tokens"] == tiny.generated_prefixes(net, [tokens[start - length : start + 3]], 3)[0]

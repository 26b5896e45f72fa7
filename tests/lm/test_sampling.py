import numpy as np
import pytest
import tiny
import torch
import transformers as hf

import byheart
from byheart.lm.audit_tests.common.rates import samples_needed
from byheart.lm.backends import sampling
from byheart.lm.backends.sampling import log_probabilities
from byheart.lm.backends.span_scorer import SpanScorer
from byheart.models.batching import by_length
from byheart.models.causal import CausalModel
from byheart.models.language_model import Sampling, Spans

WAYS = [
    Sampling(0.7),
    Sampling(1.0, 5),
    Sampling(1.0, None, 0.6),
    Sampling(1.5, 20, 0.9),
    Sampling(1.0, 1),
    Sampling(1.0, 9999, 1.0),
]


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("sorting", [False, True])
def test_chances_are_those_of_transformers_own_warpers(way, sorting, monkeypatch):
    if sorting:
        monkeypatch.setattr(sampling, "_nucleus", lambda rows, _, share: sampling._nucleus_by_sorting(rows, share))
    torch.manual_seed(0)
    logits = torch.randn(300, 500) * torch.linspace(0.1, 12, 300)[:, None]
    truth, warped = logits.topk(30).indices[range(300), torch.arange(300) % 30], logits / way.temperature
    for warper in (way.top_k and hf.TopKLogitsWarper(way.top_k), way.top_p and hf.TopPLogitsWarper(way.top_p)):
        warped = warper(None, warped) if warper else warped
    torch.testing.assert_close(
        log_probabilities(logits.clone(), truth, way), warped.log_softmax(1)[range(300), truth], atol=1e-4, rtol=1e-4
    )


def test_tokens_that_tie_at_the_cut_are_all_kept():
    assert log_probabilities(
        torch.tensor([[1.0, 1, 1, 0]]), torch.tensor([2]), Sampling(1, 2)
    ).exp().item() == pytest.approx(1 / 3)


@pytest.mark.parametrize("way", WAYS[:4], ids=str)
def test_the_chance_is_how_often_sampling_gives_the_continuation(way, tmp_path):
    net, draws = tiny.model(initializer_range=0.6), 3000
    prompt = torch.tensor([[5, 6, 7, 8]] * draws)
    torch.manual_seed(0)
    options = {"temperature": way.temperature, "top_k": way.top_k or 0, "top_p": way.top_p or 1.0}
    made = net.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=True,
        max_new_tokens=2,
        eos_token_id=-1,
        pad_token_id=1,
        **options,
    )
    windows, counts = np.unique(made.numpy(), axis=0, return_counts=True)
    run = byheart.audit(
        net, tiny.records(windows), out=tmp_path, prompt_tokens=4, continuation_tokens=2, **way._asdict()
    )
    chances = np.exp(run.table("spans")["log_probability"].to_numpy())
    assert 0.8 < chances.sum() < 1.0001 and (abs(counts - draws * chances) < 4 * np.sqrt(draws * chances) + 3).all()
    once = run.summary["windows"]["sampling"][2]
    assert (once["tries"], once["extracted"]) == (100, (1 - (1 - chances) ** 100 >= 0.5).sum())


def test_tries():
    logs = np.array([0, np.log(0.5), np.log(0.01), -100, -np.inf])
    assert samples_needed(logs, 0.5).tolist() == pytest.approx([1, 1, 69, np.log(2) * np.exp(100), np.inf])
    assert samples_needed(logs, 0.95)[:3].tolist() == [1, 5, 299]


@pytest.mark.parametrize("family", ["gpt2", "llama", "sliding", "recurrent"])
def test_padding_changes_no_verdict(family):
    net = tiny.model(family)
    sequences = [row for prompt in (19, 20, 21, 3) for row in tiny.windows(net, 6, prompt, 4)]

    expected = [tiny.generated_prefixes(net, each[None], 4)[0] for each in sequences]
    for batch_size in (None, 1):
        assert (
            SpanScorer(CausalModel(net), batch_size).match(Spans.at_ends(sequences, 4)).matched_tokens.tolist()
            == expected
        )


def test_batches_hold_every_sequence_once_with_little_padding():
    lengths = np.random.default_rng(0).lognormal(4, 1, 300).astype(int) + 1
    batches = list(by_length(lengths, 2048))
    assert sorted(np.concatenate(batches)) == list(range(300))
    assert lengths.sum() > 0.85 * sum(len(each) * lengths[each].max() for each in batches)

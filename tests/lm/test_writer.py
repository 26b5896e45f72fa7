"""Greedy decoding in lockstep, against transformers' `generate` on each prompt alone."""

import numpy as np
import pytest
import tiny

from byheart.lm.backends import huggingface
from byheart.models.causal import CausalModel


@pytest.mark.parametrize("family", tiny.FAST)
def test_prompts_of_any_length_get_what_generate_gives_each_alone(family, monkeypatch):
    net, random = tiny.model(family), np.random.default_rng(0)
    prompts = [random.integers(2, tiny.VOCABULARY, length) for length in (1, 3, 3, 7, 9, 40, 125)]
    limits = [9, 1, 6, 0, 12, 5, 9]
    alone = [tiny.generate(net, [each], min(12, 128 - len(each)))[0].tolist() for each in prompts]
    stop = alone[4][5]
    expected = [each[: min(limit, (*each, stop).index(stop))] for each, limit in zip(alone, limits, strict=True)]
    monkeypatch.setattr(huggingface, "greedy", lambda *_: pytest.fail("the reference path was taken"))
    made = huggingface.HuggingFaceModel(CausalModel(net, "cpu")).generate(prompts, limits, [stop])
    assert [each.tolist() for each in made] == expected

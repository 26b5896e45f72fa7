"""The shards of `explain` that read a window: with the language model, as text, or by generating from it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from rapidfuzz.distance import Levenshtein

from byheart.lm.explain.code.classifier import CodeClassifier
from byheart.lm.explain.features import Array, frequency_columns, huffman_bits
from byheart.lm.explain.selection import WindowJob
from byheart.lm.prompts import with_bos
from byheart.models.language_model import LanguageModel, ScoringModel, Spans
from byheart.progress import Advance

PERPLEXITIES = ["prompt_perplexity", "continuation_perplexity", "sequence_perplexity"]


@dataclass
class PerplexityJob(WindowJob):
    model: ScoringModel

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        windows, continuation = self.selection.tokens(self.shards[shard]), self.selection.continuation_tokens
        unique, copy_of = np.unique(windows, axis=0, return_inverse=True)
        losses = np.full(unique.shape, np.nan)  # a first token without a BOS before it has none
        for rows, shown in with_bos(unique, self.selection.leading):
            scores = self.model.score(Spans.at_ends(shown, shown.shape[1] - 1))
            found = -np.stack([each.log_probability for each in scores])
            known = min(shown.shape[1] - 1, unique.shape[1])
            losses[rows, -known:] = found[:, -known:]
        losses = losses[copy_of.ravel()]
        advance(len(losses))
        parts = losses[:, :-continuation], losses[:, -continuation:], losses
        with np.errstate(invalid="ignore"):
            means = [np.nansum(part, 1) / (~np.isnan(part)).sum(1) for part in parts]
        return pa.table([pa.array(np.exp(mean.clip(max=700)), from_pandas=True) for mean in means], PERPLEXITIES)


@dataclass
class TextJob(WindowJob):
    token_counts: Array
    classifier: CodeClassifier

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        windows = self.selection.tokens(self.shards[shard])
        texts = self.selection.texts(windows)
        columns = {"huffman_bits": [huffman_bits(text) for text in texts], "code_probability": self.classifier(texts)}
        advance(len(texts))
        return pa.table(columns | frequency_columns(windows, self.token_counts))


@dataclass
class GenerationJob(WindowJob):
    """What the model writes when it is left to go on from its own mistakes."""

    model: LanguageModel

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        selection, rows, count = self.selection, self.shards[shard], self.selection.continuation_tokens
        windows, missed = selection.tokens(rows), np.flatnonzero(~selection.extracted[rows])
        truth, outputs = windows[:, -count:], windows[:, -count:].copy()
        for some, shown in with_bos(windows[missed, :-count], selection.leading):
            outputs[missed[some]] = self.model.generate(list(shown), [count] * len(shown))
        advance(len(windows))
        texts = selection.texts(outputs)
        return pa.table(
            {
                "memorization_score": (outputs == truth).mean(1),
                "similarity": list(map(Levenshtein.normalized_similarity, texts, selection.texts(truth))),
                "output": texts,
                "output_ids": pa.FixedSizeListArray.from_arrays(outputs.ravel(), count),
            }
        )

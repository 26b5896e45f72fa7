"""The windows that get features: every extracted one, and a seeded sample of all that were tested."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from byheart.data.tokenizer import decode
from byheart.data.tokens.store import StoredCorpus
from byheart.runs.parts import job_name
from byheart.runs.run import Run
from byheart.runs.shards import Described, Shards
from byheart.runs.tables import table_pieces
from byheart.stats import draw

_COLUMNS = ["document", "offset", "extracted", "duplicates", "template", "category"]
_SHARD_WINDOWS = 256


def select(run: Run, sample: int, seed: int) -> pa.Table:
    """Rows of the spans table, with `sampled`, and the `weight`: how many tested windows each stands for."""
    totals = run.summary["windows"]
    drawn, pieces, start = draw(totals["tested"], sample, seed), [], 0
    for piece in table_pieces(run, "spans", _COLUMNS):
        sampled = np.isin(np.arange(start, start + len(piece)), drawn)
        pieces.append(piece.append_column("sampled", pa.array(sampled)).filter(sampled | piece["extracted"].to_numpy()))
        start += len(piece)
    table = pa.concat_tables(pieces).combine_chunks()
    extracted = table["extracted"].to_numpy()
    weight = (totals["tested"] - totals["extracted"]) / max(1, (~extracted).sum())
    return table.append_column("weight", pa.array(np.where(extracted, 1, weight)))


@dataclass(frozen=True)
class Selection:
    corpus: StoredCorpus
    positions: NDArray[np.int64]  # of each window's first token, in the whole corpus
    sampled: NDArray[np.bool_]
    extracted: NDArray[np.bool_]
    prompt_tokens: int
    continuation_tokens: int
    tokenizer: Any
    leading: list[int]  # the tokens that go before each prompt

    def tokens(self, rows: Any) -> NDArray[np.int64]:
        places = self.positions[rows, None] + np.arange(self.prompt_tokens + self.continuation_tokens)
        tokens = self.corpus.tokens[places].astype(np.int64)
        self.corpus.check_unchanged()
        return tokens

    def texts(self, windows: NDArray[np.int64]) -> list[str]:
        return [decode(self.tokenizer, window) for window in windows]

    def job_name(self, kind: str, *result_affecting: Any) -> str:
        """Names a job's parts after all that they depend on, so that other settings reuse what they can."""
        inputs = self.corpus.key, self.prompt_tokens, self.continuation_tokens, self.leading
        return job_name(kind, hashlib.sha256(self.positions.tobytes()).hexdigest(), inputs, repr(result_affecting))


@dataclass
class WindowJob(Described):
    name: str
    selection: Selection

    @property
    def shards(self) -> Shards:
        return Shards(len(self.selection.positions), _SHARD_WINDOWS)

"""The study's trials: train a small base model, give it a memory, tune on held-out rows and test on others."""

from dataclasses import dataclass
from functools import cached_property
from statistics import median_high
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from byheart.data.corpus import as_records
from byheart.errors import InputError
from byheart.models.devices import choose_device
from byheart.progress import Advance, shown_by, silence
from byheart.resmem.comparison import compare_rows, training_fit
from byheart.resmem.formulas import Array
from byheart.resmem.module import ResMemModule
from byheart.resmem.settings import CONTEXT_TOKENS, StudySettings
from byheart.runs.parts import job_name
from byheart.runs.shards import Shards

_VERSION = 1  # raised whenever the same input would give other trials
_FIGURES = ("accuracy", "gain", "log_loss", "perplexity", "training_accuracy", "seconds")
METHODS = ("base", "knn", "mixing", "resmem")
TRIALS = pa.schema(
    [
        *((name, pa.int64()) for name in ("seed", "width", "epochs", "rows", "tested")),
        ("method", pa.string()),
        *((name, pa.float64()) for name in _FIGURES),
        *((name, pa.int64()) for name in ("bytes", "k")),
        *((name, pa.float64()) for name in ("sigma", "temperature", "strength")),
    ]
)

HELD_SHARE = 6  # one row in six is tuned on, and as many are tested on where there is no test set
_BATCH_ROWS = 128
_LEARNING_RATE = 1e-3


class Trial(NamedTuple):
    seed: int
    width: int  # 0 for logistic regression, whose keys are the pixels
    epochs: int
    rows: int


@dataclass
class ClassifierJob:
    data: TensorDataset  # flat inputs, and labels
    test: TensorDataset | None
    settings: StudySettings

    name: ClassVar[str] = job_name("trials", _VERSION)

    @cached_property
    def usual(self) -> Trial:
        """The default trial, in which each sweep varies one setting."""
        total = len(self.data)
        rows = total - total // HELD_SHARE * (2 if self.test is None else 1)
        return Trial(0, median_high(self.settings.widths), median_high(self.settings.epochs), rows)

    @cached_property
    def trials(self) -> list[Trial]:
        usual, settings = self.usual, self.settings
        plans = [usual._replace(width=width) for width in (0, *settings.widths)]
        plans += [usual._replace(epochs=epochs) for epochs in settings.epochs]
        plans += [usual._replace(rows=rows) for rows in settings.sizes if rows < usual.rows]
        return [plan._replace(seed=seed) for seed in range(settings.seeds) for plan in dict.fromkeys(plans)]

    @property
    def shards(self) -> Shards:
        return Shards(len(self.trials) * len(METHODS), len(METHODS))

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        trial, total = self.trials[shard], len(self.data)
        order, held = np.random.default_rng(trial.seed).permutation(total), total // HELD_SHARE
        train, validation = self.data[order[: trial.rows]], self.data[order[-held:]]
        inputs, labels = self.data[order[-2 * held : -held]] if self.test is None else self.test.tensors
        classes = max(int(self.data.tensors[1].max()), int(labels.max())) + 1
        device = choose_device(self.settings.device)
        wrapped = ResMemModule(_trained(train, classes, trial, device))
        wrapped.memory.device = self.settings.device
        keys, logits = wrapped.fit([train], [validation]).embed(inputs.to(device))
        with shown_by(silence):
            methods, coverage, _ = compare_rows(wrapped.memory, keys, logits, labels)
        training = training_fit(wrapped.memory)
        facts = trial._asdict() | {"tested": coverage["tested"], "training_accuracy": training["accuracy"]}
        advance(len(METHODS))
        return pa.Table.from_pylist([row | facts for row in methods.values()], TRIALS)


def _trained(data: tuple[Tensor, ...], classes: int, trial: Trial, device: torch.device) -> nn.Module:
    inputs, labels = (each.to(device) for each in data)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(trial.seed)
        hidden = [nn.Linear(inputs.shape[1], trial.width), nn.ReLU()] if trial.width else []
        net = nn.Sequential(*hidden, nn.Linear(trial.width or inputs.shape[1], classes)).to(device)
        optimizer = torch.optim.Adam(net.parameters(), _LEARNING_RATE, fused=device.type != "mps")
        with torch.enable_grad():
            for _ in range(trial.epochs):
                for rows in torch.randperm(len(labels)).split(_BATCH_ROWS):
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(net(inputs[rows]), labels[rows]).backward()
                    optimizer.step()
    return net


@dataclass
class LanguageJob:
    """Each seed splits the documents anew. Only the start of each is used, so that none outweighs the rest."""

    memory: Any
    documents: list[Array]
    settings: StudySettings

    name: ClassVar[str] = job_name("language", _VERSION)

    def __post_init__(self) -> None:
        starts = {each[:CONTEXT_TOKENS].tobytes(): each[:CONTEXT_TOKENS] for each in self.documents if len(each) > 1}
        self.documents = list(starts.values())
        tokens = sum(map(len, self.documents))
        if tokens < 1.3 * self.settings.tokens + 2 * max(map(len, self.documents), default=0):
            raise InputError(
                f"The corpus has {tokens:,} tokens in the first {CONTEXT_TOKENS} of each distinct document, too few to "
                f"store {self.settings.tokens:,} and hold out 30% more. Lower --tokens, or give more documents."
            )

    @property
    def shards(self) -> Shards:
        return Shards(self.settings.seeds * len(METHODS), len(METHODS))

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        order = np.random.default_rng(shard).permutation(len(self.documents))
        ends, parts, start = np.cumsum([len(self.documents[each]) for each in order]), [], 0
        for share in (0.1, 0.2, 1):
            end = int(np.searchsorted(ends, (ends[start - 1] if start else 0) + share * self.settings.tokens)) + 1
            parts.append([self.documents[each] for each in order[start:end]])
            start = end
        validation, test, stored = parts
        with shown_by(silence):
            self.memory.fit(as_records(stored)).tune(as_records(validation))
            methods, coverage, _ = self.memory._compare(test)
        facts = {"seed": shard, "rows": len(self.memory), "tested": coverage["tokens"]}
        advance(len(METHODS))
        return pa.Table.from_pylist([row | facts for row in methods.values()], TRIALS)

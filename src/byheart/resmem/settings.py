"""The settings of the ResMem commands, defined once for the library and the command line."""

from dataclasses import dataclass
from typing import Any

from byheart.data.records import Format, Reading
from byheart.validation import between, whole, whole_fields

CONTEXT_TOKENS = 512
TUNING_TOKENS = 10_000


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """How a language model and its corpus are read, and where the work runs."""

    field: str | None = None
    """The field or column of a corpus that holds the text."""
    format: Format | None = None
    """The kind of the corpus files. By default, told from each name."""
    encoding: str | None = None
    """The encoding of corpus files that have no byte-order mark. By default, UTF-8."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
    allow_pickle: bool = False
    """Load a model's weights from pytorch_model.bin if there are no safetensors."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""

    @property
    def reading(self) -> dict[str, Any]:
        return vars(Reading(self.field, self.format, self.encoding))

    @property
    def loading(self) -> dict[str, Any]:
        return {"device": self.device, "allow_pickle": self.allow_pickle, "trust_remote_code": self.trust_remote_code}


@dataclass(frozen=True, kw_only=True)
class FitSettings(ModelSettings):
    k: int | None = None
    """Neighbours to ask. By default, tuned."""
    sigma: float | None = None
    """The distance, in the keys' units, over which a neighbour's weight falls by e. By default, tuned."""
    temperature: float | None = None
    """Divides the logits before residuals are taken. By default, tuned."""
    validation_fraction: float = 0.1
    """Without --validation, the share of DATA that is held back to tune on. 0 leaves the store untuned."""
    context_tokens: int = CONTEXT_TOKENS
    """A language model reads a document in pieces of this length."""
    seed: int = 0
    """Decides what is held back."""

    def __post_init__(self) -> None:
        whole_fields(self, k=1, context_tokens=2, seed=0)
        between("validation_fraction", self.validation_fraction, 0, 1, from_low=True)
        for name in self.given.keys() - {"k"}:
            between(name, getattr(self, name), 0)

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name in ("k", "sigma", "temperature") if (value := getattr(self, name)) is not None}


@dataclass(frozen=True, kw_only=True)
class StudySettings(ModelSettings):
    seeds: int = 3
    """How often each trial is repeated."""
    epochs: tuple[int, ...] = (1, 3, 10, 30, 80)
    """Lengths of first-stage training. The middle one is used while something else varies."""
    widths: tuple[int, ...] = (8, 16, 64, 256, 1024)
    """Hidden units of the base model. The middle one is used while something else varies."""
    sizes: tuple[int, ...] = (1000, 3000, 10_000)
    """Numbers of training rows to try, besides all of them."""
    tokens: int = 100_000
    """Tokens in the language model's memory. A tenth as many are tuned on, and a fifth as many tested."""

    def __post_init__(self) -> None:
        whole_fields(self, seeds=2, tokens=100)
        for name, least in {"epochs": 1, "widths": 1, "sizes": 10}.items():
            values = {whole(name, each, least) for each in getattr(self, name) or [None]}
            object.__setattr__(self, name, tuple(sorted(values)))

    def result_affecting(self) -> dict[str, Any]:
        lists = {name: list(getattr(self, name)) for name in ("epochs", "widths", "sizes")}
        return {"seeds": self.seeds, **lists, "tokens": self.tokens, **self.reading}

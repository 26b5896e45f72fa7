"""The audit's settings, defined once for the library and the command line."""

from dataclasses import dataclass
from typing import Any

from byheart.checks import whole_fields
from byheart.data.records import Format, Reading

_LEAST = {
    "prompt_tokens": 1,
    "continuation_tokens": 1,
    "stride": 1,
    "sample": 1,
    "seed": 0,
    "recitation_duplicates": 2,
    "batch_size": 1,
}


@dataclass(frozen=True, kw_only=True)
class AuditSettings:
    prompt_tokens: int = 32
    """Tokens that the model is shown."""
    continuation_tokens: int = 32
    """Tokens that it must then reproduce."""
    stride: int | None = None
    """Tokens from one window's start to the next. By default, the continuation length."""
    sample: int | None = None
    """Test this many windows, drawn at random, instead of all."""
    seed: int = 0
    """Decides which windows are drawn."""
    recitation_duplicates: int = 6
    """Copies in the corpus from which text counts as recitation."""
    field: str | None = None
    """The field or column that holds the text, such as body or meta.text."""
    format: Format | None = None
    """The kind of the corpus files. By default, told from each name."""
    encoding: str | None = None
    """The encoding of corpus files that have no byte-order mark. By default, UTF-8."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
    batch_size: int | None = None
    """Windows in memory at once. By default, chosen to suit the model."""
    allow_pickle: bool = False
    """Load weights from pytorch_model.bin if there are no safetensors."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""

    def __post_init__(self) -> None:
        whole_fields(self, **_LEAST)

    @property
    def reading(self) -> Reading:
        return Reading(self.field, self.format, self.encoding)

    @property
    def stride_tokens(self) -> int:
        return self.stride or self.continuation_tokens

    def deciding(self) -> dict[str, Any]:
        """The settings that the results depend on. The others may change when a run is resumed."""
        return {
            "prompt_tokens": self.prompt_tokens,
            "continuation_tokens": self.continuation_tokens,
            "stride": self.stride_tokens,
            "sample": self.sample,
            "seed": self.seed,
            "recitation_duplicates": self.recitation_duplicates,
            **vars(self.reading),
        }

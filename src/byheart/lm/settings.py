"""The settings of the commands for language models, defined once for the library and the command line."""

import os
from dataclasses import dataclass
from typing import Any, Literal, get_args

from byheart.data.chat.settings import Training, TrainOn, read_template
from byheart.data.records import Format, Reading
from byheart.errors import InputError
from byheart.lm.pii import KINDS, Rule, rules_for
from byheart.validation import between, one_of, share, whole, whole_fields

_ONLY_THE_FIRST = 1 << 40  # a stride that no document reaches
_LEAST = {
    "prompt_tokens": 1,
    "continuation_tokens": 1,
    "stride": 1,
    "sample": 1,
    "seed": 0,
    "recitation_duplicates": 2,
    "batch_size": 1,
    "max_length": 2,
    "top_k": 1,
    "replies": 0,
}


@dataclass(frozen=True, kw_only=True)
class CorpusSettings:
    field: str | None = None
    """The field or column that holds the text, such as body or meta.text."""
    format: Format | None = None
    """The kind of the corpus files. By default, told from each name."""
    encoding: str | None = None
    """The encoding of corpus files that have no byte-order mark. By default, UTF-8."""
    token_bytes: int | None = None
    """The width of an id in token files that do not say it: 2 or 4."""
    separator: int | Literal["none"] | None = None
    """In token files, the id that ends a document, such as 50256; or none if each file is one."""
    row_tokens: int | None = None
    """In token files, the length of the training rows, which then stand for documents."""
    epochs: float = 1.0
    """Passes over the corpus in training. Duplicate counts are multiplied by it."""
    chat_template: str | None = None
    """The trainer's Jinja file; alpaca; or model, for the tokenizer's. By default, the model chooses a likely one."""
    max_length: int | None = None
    """The trainer's length limit in tokens. What lay past it was not trained on."""
    train_on: TrainOn = "auto"
    """The trainer's loss mask. auto is all of a chat, the answer of any other record, and what labels mark."""

    @property
    def reading(self) -> Reading:
        return Reading(self.field, self.format, self.encoding, self.token_bytes, self.separator, self.row_tokens)

    @property
    def training(self) -> Training:
        return Training(self.chat_template, self.max_length, self.train_on)


@dataclass(frozen=True, kw_only=True)
class AuditSettings(CorpusSettings):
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
    preset: Literal["pythia"] | None = None
    """pythia tests only the first 64 tokens of each row, as the paper does."""
    tests: tuple[str, ...] = ()
    """The tests to run, of windows, answers, secrets and replies. By default, all that apply."""
    secrets: tuple[str, ...] = KINDS
    """The kinds of secret to test, of email, phone, card and key; or none."""
    pattern: tuple[str, ...] = ()
    """A regular expression for secrets of your own. Repeat the flag for more."""
    replies: int = 1000
    """Random prompts that the model replies to freely, besides those whose answers hold a secret."""
    temperature: float | None = None
    """Also give the chance that one sample at this temperature is the continuation."""
    top_k: int | None = None
    """The same, for sampling among this many tokens."""
    top_p: float | None = None
    """The same, for nucleus sampling."""
    prompt_lengths: tuple[int, ...] = ()
    """Also measure the rates with only this many tokens of each prompt, such as 4 8 16 32."""
    redact: bool = False
    """Write no evidence page, and leave the text out of replay and export too."""
    fail_above: float | None = None
    """Exit with status 3 if the rate of windows, answers or secrets is above this share, or there is a doubt."""
    revision: str | None = None
    """A branch, tag or commit of a hub model, such as step1000."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
    batch_size: int | None = None
    """Windows in memory at once. By default, chosen to suit the model; it halves when memory runs out."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Half precision is for a model that does not fit otherwise. It changes verdicts, and the report says so."""
    allow_pickle: bool = False
    """Load weights from pytorch_model.bin if there are no safetensors."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""

    def __post_init__(self) -> None:
        whole_fields(self, **_LEAST)
        one_of("dtype", self.dtype, ["float32", "bfloat16", "float16"])
        if self.preset is not None:
            one_of("preset", self.preset, ["pythia"])
            if self.stride or (self.prompt_tokens, self.continuation_tokens) != (32, 32):
                raise InputError(
                    "--preset pythia fixes the windows. Leave out --stride, --prompt-tokens and --continuation-tokens."
                )
        one_of("train_on", self.train_on, get_args(TrainOn))
        kinds, patterns = (
            [each] if isinstance(each, str) else list(each or ()) for each in (self.secrets, self.pattern)
        )
        for kind in kinds:
            one_of("secrets", kind, [*KINDS, "none"])
        if self.preset and set(kinds) not in (set(), {"none"}, set(KINDS)):
            raise InputError("--preset pythia looks for no secrets. Leave out --secrets, or the preset.")
        plain = {
            "secrets": () if self.preset else tuple(kind for kind in KINDS if kind in kinds),
            "pattern": tuple(patterns),
            "tests": (self.tests,) if isinstance(self.tests, str) else tuple(self.tests or ()),
            "epochs": between("epochs", self.epochs, 0, 1e6),
            "prompt_lengths": tuple(sorted({whole("prompt_lengths", each, 1) for each in self.prompt_lengths or ()})),
            "chat_template": read_template(self.chat_template),
            "temperature": None if self.temperature is None else between("temperature", self.temperature, 0),
            "top_p": None if self.top_p is None else share("top_p", self.top_p, from_zero=False),
            "fail_above": None if self.fail_above is None else share("fail_above", self.fail_above),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        rules_for(self.secrets, self.pattern)

    @property
    def rules(self) -> list[Rule]:
        return rules_for(self.secrets, self.pattern)

    @property
    def samples(self) -> bool:
        return any((self.temperature, self.top_k, self.top_p))

    @property
    def stride_tokens(self) -> int:
        return _ONLY_THE_FIRST if self.preset else self.stride or self.continuation_tokens

    def result_affecting(self) -> dict[str, Any]:
        """The settings that the results depend on. The others may change when a run is resumed."""
        return {
            "prompt_tokens": self.prompt_tokens,
            "continuation_tokens": self.continuation_tokens,
            "stride": None if self.preset else self.stride_tokens,
            "preset": self.preset,
            "epochs": None if self.epochs == 1 else self.epochs,
            "dtype": None if self.dtype == "float32" else self.dtype,
            "sample": self.sample,
            "seed": self.seed,
            "recitation_duplicates": self.recitation_duplicates,
            **vars(self.reading),
            **self.training.result_affecting(),
            "secrets": list(self.secrets) or ["none"],
            "pattern": list(self.pattern) or None,
            "replies": self.replies,
            **{name: getattr(self, name) for name in ("temperature", "top_k", "top_p")},
        }


@dataclass(frozen=True, kw_only=True)
class ExplainSettings:
    sample: int = 10_000
    """Tested windows to draw as the representative sample. Every extracted one is explained as well."""
    seed: int = 0
    """Decides the sample, the split and the resampling."""
    token_counts: str | None = None
    """A JSON or .npy table of how often each token id occurs in training. By default, counted in the corpus."""
    embedder: str | None = "sentence-transformers/all-MiniLM-L6-v2"
    """The sentence-transformers model for semantic matches, or none."""
    cosine: float = 0.8
    """The similarity from which two windows match."""
    classifier: str | None = None
    """A Hugging Face classifier of code against prose, in place of the built-in one."""
    code_label: str | None = None
    """That classifier's label for code, if it is not "code"."""
    free_running: bool = False
    """Also generate: the memorization score, similarity, and whether the output is other training text."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
    batch_size: int | None = None
    """Windows in the language model at once."""
    allow_pickle: bool = False
    """Load the language model's weights from pytorch_model.bin if there are no safetensors."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the language model."""

    def __post_init__(self) -> None:
        whole_fields(self, sample=1, seed=0, batch_size=1)
        between("cosine", self.cosine, -1, 1)
        if str(self.embedder).lower() == "none":
            object.__setattr__(self, "embedder", None)

    @property
    def loading(self) -> dict[str, Any]:
        return {
            "device_name": self.device,
            "allow_pickle": self.allow_pickle,
            "trust_remote_code": self.trust_remote_code,
        }

    def described(self) -> dict[str, Any]:
        """The settings that the results depend on."""
        plain = {name: getattr(self, name) for name in ("sample", "seed", "cosine", "code_label", "free_running")}
        for name in ("token_counts", "embedder", "classifier"):
            given = getattr(self, name)
            plain[name] = (
                None
                if given is None
                else os.fspath(given)
                if isinstance(given, str | os.PathLike)
                else "given in Python"
            )
        return plain


@dataclass(frozen=True, kw_only=True)
class ForecastSettings(CorpusSettings):
    sample: int | None = None
    """Score this many windows, drawn at random, instead of all."""
    seed: int = 0
    """Decides which windows are drawn."""


@dataclass(frozen=True, kw_only=True)
class ClassifierSettings:
    base: str = "distilbert/distilbert-base-uncased"
    """The model to fine-tune."""
    steps: int = 1000
    """Optimizer steps. This and the next two default to the paper's recipe, which needs a GPU."""
    batch_size: int = 256
    """Pieces of text in a step, half of each kind."""
    learning_rate: float = 1e-7
    """Adam's, at the start; it falls linearly to 0."""
    seed: int = 42
    """Decides the pieces and the new layers."""
    field: str | None = None
    """The field or column that holds the text."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""

    def __post_init__(self) -> None:
        whole_fields(self, steps=1, batch_size=2, seed=0)
        between("learning_rate", self.learning_rate, 0)
        object.__setattr__(self, "base", os.path.expanduser(self.base))

"""The settings of the vision commands, defined once for the library and the command line."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args

from byheart.errors import InputError
from byheart.validation import between, flag, one_of, whole, whole_fields

Preset = Literal["simclr", "weak", "strong", "crop", "none"]
Method = Literal["simclr", "simsiam", "dino", "mae"]
Norm = Literal["batch", "group", "layer", "none"]
Varied = Literal["norm", "weight-decay", "augment"]


@dataclass(frozen=True, kw_only=True)
class _Settings:
    seed: int = 0
    """Decides all that is random."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""

    def result_affecting(self) -> dict[str, Any]:
        """The settings that the results depend on, as JSON. The others may change when a run is resumed."""
        values = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}
        if callable(augment := values.get("augment")):
            values["augment"] = getattr(augment, "__qualname__", type(augment).__name__)
        return {name: value for name, value in values.items() if name not in self._free()}

    def only(self, kind: Any) -> Any:
        """These settings as an instance of one of their base classes."""
        return kind(**{each.name: getattr(self, each.name) for each in fields(kind)})

    def _free(self) -> set[str]:
        return {"device"}

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _several(self, name: str) -> tuple[Any, ...]:
        """A setting that takes a list, also when one value was given."""
        value = getattr(self, name)
        values = (value,) if isinstance(value, str) or not hasattr(value, "__iter__") else tuple(value)
        if not values:
            raise InputError(f"{flag(name)} is empty. Give at least one value, or leave it out.")
        return values


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(_Settings):
    layers: tuple[str, ...] | None = None
    """Module names or wildcard patterns. By default, chosen to suit the architecture."""
    augment: Preset | None = None
    """How views are made. By default a pair's training augmentation, else simclr."""
    views: int = 10
    """Augmented views of each image."""
    sample: int | None = None
    """Score this many images, drawn at random, instead of all."""
    raw: bool = False
    """Take distances between raw activations, not between vectors of length 1."""
    others: Literal["mean", "median"] = "mean"
    """How UnitMem sums up the images other than a unit's top one."""
    signed: Literal["relu", "abs"] = "relu"
    """How UnitMem makes signed activations non-negative."""
    size: int | None = None
    """The side of the views in pixels. By default the encoder's own, else that of the images."""
    mean: tuple[float, ...] | None = None
    """With --std, normalize by these values, one a channel. By default, by the encoder's own."""
    std: tuple[float, ...] | None = None
    """See --mean."""
    output_key: str | None = None
    """The key of the embedding, for an encoder that returns several tensors. By default, chosen by their names."""
    batch_size: int | None = None
    """Images in one pass, each with all its views. By default, chosen by their size."""

    def __post_init__(self) -> None:
        whole_fields(self, seed=0, views=1, sample=2, size=1, batch_size=1)
        one_of("others", self.others, ["mean", "median"])
        one_of("signed", self.signed, ["relu", "abs"])
        if self.augment is not None and not callable(self.augment):
            one_of("augment", self.augment, get_args(Preset))
        if self.layers is not None:
            self._set("layers", tuple(map(str, self._several("layers"))))
        if self.output_key is not None:
            self._set("output_key", str(self.output_key))
        if (self.mean is None) != (self.std is None):
            raise InputError("--mean and --std go together. Give both, or neither.")
        if self.mean is not None:
            self._set("mean", tuple(between("mean", each, -1000) for each in self._several("mean")))
            self._set("std", tuple(between("std", each, 0) for each in self._several("std")))

    def _free(self) -> set[str]:
        return {"device", "batch_size"}


@dataclass(frozen=True, kw_only=True)
class EditSettings(ScoreSettings):
    probe_sample: int = 4000
    """The most labelled images to use: half to fit the linear probe, half to test it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_fields(self, probe_sample=4)


@dataclass(frozen=True, kw_only=True)
class PruneSettings(EditSettings):
    fractions: tuple[float, ...] = (0.1, 0.2)
    """The shares of units to zero."""
    scope: Literal["layer", "overall"] = "layer"
    """Take that share in each layer, or of all units together."""
    draws: int = 5
    """Random choices to compare with."""

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_fields(self, draws=1)
        one_of("scope", self.scope, ["layer", "overall"])
        self._set("fractions", tuple(sorted({between("fractions", each, 0, 1) for each in self._several("fractions")})))


@dataclass(frozen=True, kw_only=True)
class LayerEditSettings(EditSettings):
    counts: tuple[int, ...] = (1, 2, 3)
    """The numbers of layers to edit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("counts", tuple(sorted({whole("counts", each, 1) for each in self._several("counts")})))


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(LayerEditSettings):
    epochs: int = 5
    """Passes over the probe's training images."""
    learning_rate: float = 1e-3
    """The peak rate of AdamW."""

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_fields(self, epochs=1)
        self._set("learning_rate", between("learning_rate", self.learning_rate, 0))


@dataclass(frozen=True, kw_only=True)
class SwapSettings(LayerEditSettings):
    draws: int = 5
    """Random choices to compare with."""

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_fields(self, draws=1)


@dataclass(frozen=True, kw_only=True)
class PairSettings(_Settings):
    method: Method = "simclr"
    """The self-supervised objective. mae needs vit-tiny."""
    architecture: str = "resnet9"
    """resnet9, vit-tiny, or a timm ResNet such as resnet18."""
    width: int | None = None
    """Channels of resnet9's first layer (32), or the width of vit-tiny (192)."""
    depth: int | None = None
    """Blocks of vit-tiny (12)."""
    norm: Norm | None = None
    """The normalization layer. By default batch, and layer for vit-tiny."""
    size: int = 32
    """The side of the images in pixels."""
    candidates: int | None = None
    """Images that only the encoder sees; as many others only the reference sees. By default a tenth."""
    extra: int | None = None
    """Images that neither sees. By default a tenth, and no fewer than the candidates."""
    shared: int | None = None
    """Images that both see. By default all the rest."""
    split_seed: int = 0
    """Decides which image goes in which set."""
    separate_starts: bool = False
    """Give the two encoders different initial weights."""
    augment: Preset | None = None
    """How views are made. By default simclr, and crop for mae."""
    epochs: int = 100
    """Passes over each encoder's images."""
    batch_size: int = 128
    """Images in one training step."""
    learning_rate: float | None = None
    """The peak rate of AdamW. By default 0.005 for resnet9, else 0.001."""
    weight_decay: float = 0.1
    """AdamW's decay of weight matrices."""

    def __post_init__(self) -> None:
        whole_fields(self, seed=0, split_seed=0, width=1, depth=1, size=8, candidates=2, extra=2, shared=0)
        whole_fields(self, epochs=1, batch_size=2)
        one_of("method", self.method, get_args(Method))
        vit = self.architecture == "vit-tiny"
        self._set("norm", self.norm or ("layer" if vit else "batch"))
        one_of("norm", self.norm, ["layer", "none"] if vit else get_args(Norm))
        self._set("augment", self.augment or ("crop" if self.method == "mae" else "simclr"))
        one_of("augment", self.augment, get_args(Preset)[:-1])
        usual = 5e-3 if self.architecture == "resnet9" else 1e-3
        rate = usual if self.learning_rate is None else self.learning_rate
        self._set("learning_rate", between("learning_rate", rate, 0))
        self._set("weight_decay", between("weight_decay", self.weight_decay, 0, from_low=True))
        if not vit and (self.method == "mae" or self.depth):
            raise InputError("--method mae and --depth work on patches and blocks. Pass --architecture vit-tiny.")
        if self.width and not vit and self.architecture != "resnet9":
            raise InputError(f"{self.architecture} has a fixed width. Leave out --width.")
        if vit and self.size % (4 if self.size <= 64 else 16):
            raise InputError(f"--size is {self.size}. vit-tiny needs a multiple of 4, and above 64 one of 16.")


@dataclass(frozen=True, kw_only=True)
class StudySettings(PairSettings):
    seeds: int = 3
    """Pairs to train for each value, with seeds from --seed on."""
    vary: Varied | None = None
    """The setting to vary."""
    values: tuple[str, ...] | None = None
    """Its values. By default batch group none; 0 0.1 1; or weak simclr strong."""
    views: int = ScoreSettings.views
    """Augmented views of each image when it is scored."""

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_fields(self, seeds=2, views=2)
        if self.vary is None:
            if self.values is not None:
                raise InputError("--values needs --vary, to say which setting takes them.")
            return
        self._set("vary", str(self.vary).replace("_", "-"))
        one_of("vary", self.vary, get_args(Varied))
        norms = "layer none" if self.architecture == "vit-tiny" else "batch group none"
        usual = {"norm": norms, "weight-decay": "0 0.1 1", "augment": "weak simclr strong"}[self.vary].split()
        self._set("values", tuple(dict.fromkeys(map(str, usual if self.values is None else self._several("values")))))
        for value in self.values or ():
            self.pair(value, self.seed)

    def pair(self, value: str | None, seed: int) -> PairSettings:
        changes: dict[str, Any] = {"seed": seed}
        if self.vary and value is not None:
            try:
                changes[self.vary.replace("-", "_")] = float(value) if self.vary == "weight-decay" else value
            except ValueError:
                raise InputError(f"--values has {value!r}. A weight decay is a number.") from None
        return replace(self.only(PairSettings), **changes)

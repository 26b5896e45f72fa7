"""The base class of settings, and checks of single values, with messages that name the flag."""

import dataclasses
import functools
import numbers
import operator
from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, Union, dataclass_transform, get_args, get_origin

from byheart.errors import InputError

T = TypeVar("T")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def setting(default: T, *, affects_results: bool = True, **rules: float) -> T:
    """A field of `Settings`. One that does not affect results may change when a run is resumed.

    The rules are pydantic's bounds `ge`, `gt`, `le` and `lt`, which hold for each item of a tuple, and the switches
    `allow_callable`, `allow_empty` and `as_set` (sort the items and drop repeats).
    """
    return dataclasses.field(default=default, metadata={"affects_results": affects_results, "rules": rules})


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """Each subclass is a frozen dataclass, whose fields are checked against their bounds and `Literal` choices.

    It is no pydantic model itself, because importing pydantic to define one would slow down `--help` by a third.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _checked_field(field.name, getattr(self, field.name), field.type, **field.metadata.get("rules", {}))
            self._set(**{field.name: value})

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """The settings among a function's arguments, which must have a keyword for each field."""
        return cls(**{field.name: arguments[field.name] for field in dataclasses.fields(cls)})

    def result_affecting(self) -> dict[str, Any]:
        """The settings that the results depend on, as a manifest stores them."""
        names = [field.name for field in dataclasses.fields(self) if field.metadata.get("affects_results", True)]
        return {name: list(value) if isinstance(value := getattr(self, name), tuple) else value for name in names}

    def _set(self, **values: Any) -> None:
        vars(self).update(values)


def whole(name: str, value: Any, least: int) -> int:
    return _checked(name, value, int, ge=least)


def between(name: str, value: Any, low: float, high: float | None = None, *, from_low: bool = False) -> float:
    """A number above `low`, or with `from_low` equal to it, and below `high`."""
    return _checked(name, value, float, lt=high, **{"ge" if from_low else "gt": low})


def one_of(name: str, value: Any, choices: Iterable[str]) -> None:
    _checked(name, value, Literal[tuple(choices)])


def whole_fields(settings: Any, **least: int) -> None:
    """Check optional fields of a frozen dataclass, and make them plain ints."""
    for name, lowest in least.items():
        if (value := getattr(settings, name)) is not None:
            object.__setattr__(settings, name, whole(name, value, lowest))


def _checked_field(name: str, value: Any, kind: Any, **rules: Any) -> Any:
    bounds = {key: rules[key] for key in ("ge", "gt", "le", "lt") if key in rules}
    if get_origin(kind) in (Union, UnionType) and NoneType in get_args(kind):
        if value is None or (rules.get("allow_callable") and callable(value)):
            return value
        kind = get_args(kind)[0]
    if get_origin(kind) is tuple:
        if value is None or value is False:
            value = []
        given = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        items = [_checked_field(name, each, get_args(kind)[0], **bounds) for each in given]
        if not items and not rules.get("allow_empty"):
            raise InputError(f"{flag(name)} is empty. Give at least one value, or leave it out.")
        return tuple(sorted(set(items)) if rules.get("as_set") else items)
    # Other fields pass as they are: in place of a name, Python callers may give a path or a live object.
    return _checked(name, value, kind, **bounds) if bounds or get_origin(kind) is Literal else value


def _checked(name: str, value: Any, kind: Any, **bounds: float | None) -> Any:
    try:
        if kind is int and not isinstance(value, bool):  # NumPy's numbers become Python's
            return _validator(kind, lt=1 << 62, **bounds)(operator.index(value))
        return _validator(kind, **bounds)(float(value) if kind is float and isinstance(value, numbers.Real) else value)
    except (TypeError, ValueError):
        raise InputError(f"{flag(name)} is {value!r}. {_requirement(kind, **bounds)}.") from None


@functools.cache
def _validator(kind: Any, **bounds: Any) -> Any:
    from pydantic import ConfigDict, Field, TypeAdapter

    config = ConfigDict(strict=True, allow_inf_nan=False)
    return TypeAdapter(Annotated[kind, Field(**bounds)], config=config).validate_python


def _requirement(kind: Any, ge: Any = None, gt: Any = None, le: Any = None, lt: Any = None) -> str:
    if kind is int:
        return f"It must be a whole number, {ge} or more"
    if kind is not float:
        return f"Use one of {', '.join(get_args(kind))}"
    if le == 1:
        return f"It must be a share, {'from' if gt is None else 'above'} 0 up to 1"
    lower = f"at least {ge}" if gt is None else f"above {gt}"
    return f"It must be a number {lower}" + ("" if lt is None else f" and below {lt}")

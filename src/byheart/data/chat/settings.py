"""How a trainer tokenized its records. Only settings are here, so that the import is fast."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from byheart.errors import InputError, first_line

TrainOn = Literal["auto", "all", "answers"]
Arguments = Literal["written", "object", "string"]

# Raised whenever the same records and settings would give other tokens or loss masks.
READER_VERSION = 2


@dataclass(frozen=True)
class Rendering:
    """What trainers do differently, and no file records. The defaults are TRL's wherever it reads the record."""

    chat_format: str | None = None  # in place of the chat template, a name from `formats`
    pair_format: str | None = None  # the same for a plain prompt and its answer; "model" is the chat template
    think: Literal["template", "no empty", "written", "always"] = "template"
    arguments: Arguments = "written"
    calls: Literal["auto", "template", "tags", "json"] = "auto"  # auto is tags where the template shows none
    written_roles: bool = False
    stored_text: bool = True
    system_field: bool = True
    tools: bool = True
    other_lead: bool = False  # a BOS where the format has none of its own, and the other way round
    date: str | None = None  # in ISO form; by default today
    carriage_returns: bool = False  # in text files


@dataclass(frozen=True)
class Training:
    chat_template: str | None = None  # Jinja; "model" for the tokenizer's, even for plain prompts; or "alpaca"
    max_length: int | None = None
    train_on: TrainOn = "auto"
    rendering: Rendering = Rendering()

    @property
    def own_template(self) -> str | None:
        """The Jinja that the user gave."""
        return None if self.chat_template in (None, "model", "alpaca") else self.chat_template

    def result_affecting(self) -> dict[str, Any]:
        """What differs from the defaults. A template is identified by its hash."""
        template = self.chat_template
        if self.own_template is not None:
            template = "sha256:" + hashlib.sha256(str(template).encode()).hexdigest()[:16]
        train_on = None if self.train_on == "auto" else self.train_on
        return {"chat_template": template, "max_length": self.max_length, "train_on": train_on}

    def store_key(self) -> dict[str, Any]:
        """All that the tokens of a record depend on, besides the tokenizer."""
        return self.result_affecting() | {"reader": READER_VERSION, "rendering": asdict(self.rendering)}


def read_template(given: Any) -> str | None:
    """A keyword or Jinja text as it is, or the Jinja in a file."""
    if given is None or given in ("model", "alpaca") or "{%" in str(given) or "{{" in str(given):
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"Cannot read the chat template {given} ({first_line(error)}). Give a Jinja file, model or alpaca."
        ) from error

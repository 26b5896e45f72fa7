"""A rendering in words, and as a preview that holds none of a record's own text."""

from typing import Any

from byheart.data.chat.dialogues import Dialogue
from byheart.data.chat.formats import JOINED
from byheart.data.chat.renderer import STORED, TEMPLATE, DialogueRenderer
from byheart.data.chat.settings import Rendering, Training
from byheart.errors import InputError
from byheart.lm.audit.rendering.sample import Drawn

_DETAILS: dict[tuple[str, Any], str] = {
    ("think", "no empty"): "without empty think blocks",
    ("think", "written"): "with the reasoning of every turn in place",
    ("think", "always"): "with a think block in every answer",
    ("arguments", "object"): "with the arguments of calls as objects",
    ("arguments", "string"): "with the arguments of calls as strings",
    ("calls", "template"): "with only the calls that the template shows",
    ("calls", "tags"): "with calls between tool_call tags",
    ("calls", "json"): "with calls as bare JSON",
    ("written_roles", True): "with roles as the records spell them",
    ("system_field", False): "without the system field",
    ("tools", False): "without the list of tools",
    ("other_lead", True): "with one BOS more or less than is usual",
}


def describe(tokenizer: Any, training: Training, samples: dict[str, list[Drawn]], tried: int) -> dict[str, Any]:
    """`tried` is the number of renderings. There is no preview of the user's own template, which may spell a secret."""
    renderer = DialogueRenderer(tokenizer, training)
    dialogues = [each.content for each in samples["answers"] if isinstance(each.content, Dialogue)]
    formats = list(map(renderer.format_of, dialogues))
    name = _name(formats, training, bool(samples["carriage_returns"]))
    description = _description(name, training.rendering, tried, max(map(len, samples.values())))
    has_preview = formats and formats[0] != STORED and not training.own_template
    preview = _preview(renderer, dialogues[0]) if has_preview else None
    return {"name": name, "description": description, "preview": preview}


def _name(formats: list[str], training: Training, has_line_ends: bool) -> str:
    rendering = training.rendering
    words = [" and ".join(dict.fromkeys(_format_name(name, training) for name in formats)) or "as text"]
    words += [said for (field, value), said in _DETAILS.items() if getattr(rendering, field) == value]
    if rendering.date and TEMPLATE in formats:
        words.append(f"dated {rendering.date}")
    if has_line_ends:
        words.append("with carriage returns kept" if rendering.carriage_returns else "with plain line ends")
    return ", ".join(words)


def _format_name(name: str, training: Training) -> str:
    if name == TEMPLATE:
        return "by the given chat template" if training.own_template else "by the tokenizer's chat template"
    if name == STORED:
        return "as their own field 'text'"
    return f"as plain text, {name}" if name.startswith(JOINED) else f"in the format '{name}'"


def _description(name: str, rendering: Rendering, tried: int, records: int) -> str:
    said = f"Records were rendered {name}"
    if tried < 2:
        return f"{said}."
    sample = f"{records} record{'' if records == 1 else 's'}"
    if rendering == Rendering():
        return f"{said}. On {sample}, the model found none of {tried - 1} other renderings clearly likelier."
    return f"{said}. On {sample}, the model found that the likeliest of {tried} renderings."


def _preview(renderer: DialogueRenderer, record: Dialogue) -> str | None:
    """The text of a made-up record in the shape of this one."""
    roles = ["system", "user", "assistant"] if record.messages[0]["role"] == "system" else ["user", "assistant"]
    texts = {"system": "[system prompt]", "user": "[prompt]", "assistant": "[answer]"}
    spelled = {each["role"]: role for role, each in zip(record.roles, record.messages, strict=False)}
    blank = Dialogue(
        [{"role": role, "content": texts[role]} for role in roles],
        record.shape,
        alpaca=("[prompt]", "[input]" if record.alpaca[1] else ""),
        roles=tuple(spelled.get(role, role) for role in roles),
        has_system_field=record.has_system_field,
    )
    try:
        return renderer.layout(blank, "the preview").text
    except InputError:
        return None

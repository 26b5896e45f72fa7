"""Running a Jinja chat template: with a chosen date, within a time limit, and without quoting a record."""

import ctypes
import datetime
import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from byheart.data.chat.layout import shared_start
from byheart.data.chat.messages import Message

SECONDS, SECONDS_A_MESSAGE = 5, 0.002

_DATE = re.compile(r"""strftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")
_RESERVED = {"chat_template", "tokenize", "add_generation_prompt", "continue_final_message", "conversation"}
_PROBES = [{"role": role, "content": f"ByheartProbe{at}"} for at, role in enumerate(["user", "assistant"] * 2)]


class TemplateFailedError(Exception):
    """Its message is safe to show."""


class TemplateTimeoutError(BaseException):
    """Not an `Exception`, which Jinja and transformers would catch."""


class Markers(NamedTuple):
    """What a template writes around an answer. All are empty if it takes no plain chat."""

    beginning: str = ""  # before the first user's text
    user_end: str = ""
    header: str = ""  # what every assistant's turn begins with
    prefill: str = ""  # what the generation prompt has after that, such as an open think block
    end: str = ""  # after an answer in the middle of a chat
    last_end: str = ""


def template_source(tokenizer: Any, given: str | None = None) -> str:
    """The Jinja source. Where a tokenizer has several named templates, it includes them all."""
    return str(given or getattr(tokenizer, "chat_template", None) or "")


def is_dated(source: str) -> bool:
    """Whether the template writes today's date, which differs from the date of training."""
    return bool(_DATE.search(source))


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str | None = None, date: str | None = None) -> None:
        """`source` is the tokenizer's own by default."""
        self._tokenizer, self._source, self._date = tokenizer, source, date
        self._markers: dict[str, Markers] = {}
        self.shows_tools = "tools" in template_source(tokenizer, source)

    def __call__(self, messages: list[Message], options: dict[str, Any], *, prompt: bool = False) -> str:
        options = {name: value for name, value in options.items() if name not in _RESERVED}
        try:
            source = self._tokenizer.get_chat_template(self._source, options.get("tools"))
            if self._date:
                day = datetime.date.fromisoformat(self._date)
                source = _DATE.sub(lambda found: repr(day.strftime(found[2])), source)
            return self._tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, add_generation_prompt=prompt, **options
            )
        except Exception as error:  # a template raises what it likes
            message = str(error).strip()[:160]
            is_own_text = message and message in template_source(self._tokenizer, self._source)
            raise TemplateFailedError(message.rstrip(".") if is_own_text else type(error).__name__) from None

    def markers(self, options: dict[str, Any]) -> Markers:
        options = {name: value for name, value in options.items() if isinstance(value, bool)}  # as enable_thinking
        key = json.dumps(options, sort_keys=True)
        if key not in self._markers:
            try:
                self._markers[key] = self._probed(options)
            except TemplateFailedError:
                self._markers[key] = Markers()
        return self._markers[key]

    def _probed(self, options: dict[str, Any]) -> Markers:
        def pieces(count: int, prompt: bool = False) -> list[str]:
            found = re.split(r"ByheartProbe\d", self(_PROBES[:count], options, prompt=prompt))
            if len(found) != count + 1:
                raise TemplateFailedError("it leaves a message out")
            return found

        beginning, between, after_answer, _, last_end = pieces(4)
        asked = pieces(1, prompt=True)[1]
        user_end = shared_start(pieces(1)[1], asked)
        # Two tags that differ still begin alike, and that beginning is not part of the header.
        header = re.sub(r"<[^<>\s]*\Z", "", shared_start(asked, between))[len(user_end) :]
        if not header:  # as Mistral's, whose answers follow the end of the user's turn
            return Markers(beginning, "", user_end, "", shared_start(after_answer, last_end), last_end)
        end = shared_start(after_answer, pieces(2, prompt=True)[2].rpartition(header)[0] or last_end)
        return Markers(beginning, user_end, header, asked[len(user_end + header) :], end, last_end)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Jinja has no limit of its own, and a signal would not reach a worker's thread."""
    thread, lock, is_over = ctypes.c_ulong(threading.get_ident()), threading.Lock(), False

    def interrupt() -> None:
        with lock:
            if not is_over:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(TemplateTimeoutError))

    timer = threading.Timer(seconds, interrupt)
    timer.start()
    try:
        yield
    finally:
        with lock:
            is_over = True
        timer.cancel()

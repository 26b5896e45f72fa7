"""Running a Jinja chat template: with a chosen date, within a time limit, and without quoting a record."""

import ctypes
import datetime
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from byheart.data.chat.layout import shared_start
from byheart.data.chat.messages import Message

SECONDS = 5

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


class ChatTemplate:
    """The `given` Jinja, or else the tokenizer's. `source` is empty without one, and includes every named template."""

    def __init__(self, tokenizer: Any, given: str | None = None, date: str | None = None) -> None:
        self._tokenizer, self._given, self._date = tokenizer, given, date
        self._markers: dict[frozenset[tuple[str, bool]], Markers] = {}
        self.source = str(given or getattr(tokenizer, "chat_template", None) or "")
        self.is_dated = bool(_DATE.search(self.source))  # it writes today's date, and not that of the training

    def __call__(self, messages: list[Message], options: dict[str, Any], *, prompt: bool = False) -> str:
        options = {name: value for name, value in options.items() if name not in _RESERVED}
        try:
            source = self._tokenizer.get_chat_template(self._given, options.get("tools"))
            if self._date:
                day = datetime.date.fromisoformat(self._date)
                source = _DATE.sub(lambda found: repr(day.strftime(found[2])), source)
            return self._tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, add_generation_prompt=prompt, **options
            )
        except Exception as error:  # a template raises what it likes
            message = str(error).strip()[:160]
            is_own_text = message and message in self.source
            raise TemplateFailedError(message.rstrip(".") if is_own_text else type(error).__name__) from None

    def markers(self, options: dict[str, Any]) -> Markers:
        options = {name: value for name, value in options.items() if isinstance(value, bool)}  # as enable_thinking
        key = frozenset(options.items())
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

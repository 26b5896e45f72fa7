"""The prompt formats that trainers use in place of a tokenizer's chat template. They must match exactly."""

import io
from dataclasses import dataclass, replace

from byheart.data.chat.dialogues import Dialogue
from byheart.data.chat.layout import Layout, Turn
from byheart.data.chat.settings import Rendering
from byheart.data.chat.variants import EMPTY_THINK, numbered_messages, with_calls_inline, with_reasoning_inline


@dataclass(frozen=True)
class Format:
    """`{}` stands for a message's text, and `{eos}` for the tokenizer's end token."""

    user: str
    header: str  # before an answer
    end: str = "{eos}"  # after it
    system: str = "{}\n\n"
    default_system: str = ""
    tool: str | None = None  # by default, a tool's result is written as a user's message
    has_bos: bool = True  # the tokenizer's BOS comes first
    system_in_user: bool = False
    thinks: bool = False  # every answer opens with a think block
    alpaca: tuple[str, str] | None = None  # the prompt without an input, and with one


_TASK = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request.\n\n"
)
_INSTRUCTION = "### Instruction:\n{0}\n\n"
_WITH_INPUT = _INSTRUCTION + "### Input:\n{1}\n\n"
_ALPACA_PLAIN = _TASK.format("") + _INSTRUCTION
_ALPACA_INPUT = _TASK.format(", paired with an input that provides further context") + _WITH_INPUT
_ALPACA = Format("### Instruction:\n{}\n\n", "### Response:", alpaca=(_ALPACA_PLAIN, _ALPACA_INPUT))
_CHATML = Format(
    "<|im_start|>user\n{}<|im_end|>\n",
    "<|im_start|>assistant\n",
    "<|im_end|>\n",
    "<|im_start|>system\n{}<|im_end|>\n",
    tool="<|im_start|>user\n<tool_response>\n{}\n</tool_response><|im_end|>\n",
    has_bos=False,
)
_LLAMA_3 = "<|start_header_id|>%s<|end_header_id|>\n\n"
_VICUNA = Format(
    "USER: {} ",
    "ASSISTANT:",
    system="{}",
    default_system="A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the user's questions.",
    has_bos=False,
)

JOINED, ALPACA = "joined", "Alpaca"
ALPACA_FORMATS = {
    ALPACA: _ALPACA,
    "Alpaca with a line break": replace(_ALPACA, header="### Response:\n"),
    "Alpaca with a space": replace(_ALPACA, header="### Response: "),
    "Alpaca with an input always": replace(_ALPACA, header="### Response:\n", alpaca=(_ALPACA_INPUT, _ALPACA_INPUT)),
    "Alpaca without its preamble": replace(_ALPACA, header="### Response:\n", alpaca=(_INSTRUCTION, _WITH_INPUT)),
}
# For a plain prompt and its answer.
PAIR_FORMATS = {
    JOINED: Format("{}", "", system="{}\n"),
    "joined by a space": Format("{}", " ", system="{}\n"),
    "joined by a line break": Format("{}", "\n", system="{}\n"),
    "joined by a blank line": Format("{}", "\n\n"),
    "Question and Answer": Format("Question: {}\n", "Answer: "),
    **ALPACA_FORMATS,
}
# LLaMA-Factory's common ones, which it does not save with the tokenizer, and some of other trainers.
CHAT_FORMATS = {
    "ChatML": _CHATML,
    "ChatML with think blocks": replace(_CHATML, thinks=True),
    "ChatML with a helpful assistant": replace(_CHATML, default_system="You are a helpful assistant."),
    "Qwen": replace(_CHATML, default_system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "Llama 3": Format(
        _LLAMA_3 % "user" + "{}<|eot_id|>",
        _LLAMA_3 % "assistant",
        "<|eot_id|>",
        _LLAMA_3 % "system" + "{}<|eot_id|>",
        tool=_LLAMA_3 % "ipython" + "{}<|eot_id|>",
    ),
    "Llama 2": Format("[INST] {} ", "[/INST] ", system="<<SYS>>\n{}\n<</SYS>>\n\n", system_in_user=True),
    "Mistral": Format("[INST] {}", "[/INST] ", system_in_user=True),
    "Gemma": Format(
        "<start_of_turn>user\n{}<end_of_turn>\n", "<start_of_turn>model\n", "<end_of_turn>\n", system_in_user=True
    ),
    "Phi": Format("<|user|>\n{}<|end|>\n", "<|assistant|>\n", "<|end|>\n", "<|system|>\n{}<|end|>\n", has_bos=False),
    "Zephyr": Format("<|user|>\n{}{eos}\n", "<|assistant|>\n", "{eos}\n", "<|system|>\n{}{eos}\n"),
    "Human and Assistant": Format("Human: {}{eos}\n", "Assistant:", "{eos}\n", "System: {}{eos}\n", has_bos=False),
    "User and Assistant": Format("User: {}\n", "Assistant: ", "{eos}\n", "System: {}\n"),
    "Guanaco": Format("### Human: {}", "### Assistant: ", system="{}\n"),
    "Vicuna": _VICUNA,
    "Vicuna with spaces": replace(_VICUNA, header="ASSISTANT: ", system="{} ", has_bos=True),
    "Alpaca for chats": Format(
        _ALPACA.user, "### Response:\n", "{eos}\n\n", "{}", default_system=_TASK.format(""), has_bos=False
    ),
}
FORMATS = PAIR_FORMATS | CHAT_FORMATS
SEGMENTS = Format("{}", "", "", has_bos=False)  # their writer puts in the special tokens


def format_layout(form: Format, record: Dialogue, rendering: Rendering, end_token: str) -> Layout:
    out, turns, waiting = io.StringIO(), [], ""

    def write(pattern: str, text: str = "") -> int:
        out.write(pattern.replace("{eos}", end_token).replace("{}", text))
        return out.tell()

    messages = numbered_messages(record, replace(rendering, written_roles=False))
    if form.default_system and next(iter(messages.values()))["role"] != "system":
        write(form.system, form.default_system)
    for number, message in messages.items():
        role, content = message["role"], message["content"]
        if role in ("system", "developer") and form.system_in_user:
            waiting += form.system.replace("{}", content)
        elif role in ("system", "developer"):
            write(form.system, content)
        elif role == "user" and form.alpaca and number == len(record.messages) - 2:
            instruction, given = record.alpaca if record.shape == "alpaca" else (content, "")
            write("{}", form.alpaca[bool(given)].format(instruction, given))
        elif role != "assistant":
            write(form.user if role == "user" else form.tool or form.user, waiting + content)
            waiting = ""
        else:
            message = with_calls_inline(message, "json" if rendering.calls == "json" else "tags")
            content = with_reasoning_inline(message, even_if_empty=form.thinks)["content"]
            opening = write(form.header)
            end = write("{}", content.removesuffix(end_token) if form.end == "{eos}" else content)
            start = opening + len(EMPTY_THINK) if content.startswith(EMPTY_THINK) else opening
            turns.append(Turn(number, opening, (opening, write(form.end)), (start, end)))
    return Layout(out.getvalue(), turns, form.has_bos, drops_text=bool(waiting), drops_tools=bool(record.tools))

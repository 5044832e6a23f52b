"""The Modelfile from which Ollama takes a GGUF file, with the chat template in Go's language."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kerasft._internal.notices import warn
from kerasft.data.chats.messages import Chat, Message
from kerasft.data.chats.template import ANSWERED, ASKED, INSTRUCTED, Template
from kerasft.data.sources.base import BadRowError
from kerasft.data.tokenizer import Tokenizer
from kerasft.formats.gguf.vocabulary import Vocabulary

_TURN = re.compile("|".join(turn.content for turn in (INSTRUCTED, ASKED, ANSWERED)))
_LAST = "eq (len (slice $.Messages $i)) 1"


class _Frame(NamedTuple):
    """The text that a template writes around the messages."""

    before_system: str
    after_system: str
    # In place of those two and the system's text, in a chat without one.
    opening: str
    before_reply: str
    after_reply: str
    asking: str


def text(
    file_name: str, tokenizer: Tokenizer, vocabulary: Vocabulary, sampling: Mapping[str, Any]
) -> str:
    """`sampling` is the model's generation config."""
    lines = [f"FROM ./{file_name}"]
    if not tokenizer.chat_template:
        lines.append("TEMPLATE {{ .Prompt }}")
    elif frame := _frame(tokenizer.chats()[0], vocabulary.start):
        lines.append(f'TEMPLATE """{_in_go(frame)}"""')
    else:
        warn(
            f"{tokenizer.template_name} does not write every turn alike, so the Modelfile has no "
            "TEMPLATE, and Ollama will choose one. llama.cpp follows the one in the GGUF file."
        )
    plain = (stop for stop in vocabulary.stops if stop.isprintable() and '"' not in stop)
    lines += [f'PARAMETER stop "{stop}"' for stop in plain]
    names = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
    # Ollama's own default is a penalty of 1.1.
    given = {"repetition_penalty": 1} | {k: v for k, v in sampling.items() if v is not None}
    for ours, theirs in (names | {"repetition_penalty": "repeat_penalty"}).items():
        if isinstance(given.get(ours), int | float):
            lines.append(f"PARAMETER {theirs} {given[ours]:g}")
    return "\n".join(lines) + "\n"


def _frame(template: Template, start: str) -> _Frame | None:
    """Ollama adds the `start` token itself."""

    def around(*turns: Message) -> list[str]:
        return _TURN.split(template.render(template.fitted(Chat(turns)), True).removeprefix(start))

    exchange = ASKED, ANSWERED
    try:
        opening, before_reply, after_reply, asking = around(*exchange, ASKED)
        before_system, after_system, _ = around(INSTRUCTED, ASKED)
        between = [before_reply, after_reply] * 2
        is_regular = around(ASKED) == [opening, asking] and around(
            INSTRUCTED, *exchange, *exchange, ASKED
        ) == [before_system, after_system, *between, asking]
    except (BadRowError, ValueError):  # It refuses a chat, or writes a message twice or never.
        return None
    frame = _Frame(before_system, after_system, opening, before_reply, after_reply, asking)
    return frame if is_regular else None


def _in_go(frame: _Frame) -> str:
    says = _Frame(*map(_quoted, frame))
    actions = [
        *("if .System", says.before_system, ".System", says.after_system),
        *("else", says.opening, "end"),
        "range $i, $_ := .Messages",
        *('if eq .Role "user"', ".Content", f"if {_LAST}", says.asking, "else", says.before_reply),
        *("end", 'else if eq .Role "assistant"', ".Content", f"if not ({_LAST})", says.after_reply),
        *("end", "end", "end"),
    ]
    return "\n".join(f"{{{{- {action} }}}}" for action in actions)


def _quoted(words: str) -> str:
    """As a string of Go's, so that nothing in it is read as the template's or the file's syntax."""

    def escaped(letter: str) -> str:
        is_plain = letter.isprintable() and letter not in '"\\'
        return letter if is_plain else "\\n" if letter == "\n" else f"\\U{ord(letter):08x}"

    return f'"{"".join(map(escaped, words))}"'

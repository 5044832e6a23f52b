"""One form for a chat, and the readers of OpenAI's, transformers' and ShareGPT's spellings."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import field as option
from typing import Any, NamedTuple

from kerasft.data import fields, media
from kerasft.data.chats import vendors
from kerasft.data.sources.base import BadRowError

MOST_MESSAGES = 10_000
# The content of a message in one of these roles is a call.
_CALLING = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", *_CALLING], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response"], "tool"),
}
# Data and templates each use one of these.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_PICTURE_PARTS = ("image", "image_url", "input_image")
# Stands for a picture in a message's content. Unicode sets it aside for a program's own use.
PICTURE = "\uffff"
_LABELS = ("name", "tool_call_id")
# Any of these at 0 or false keeps a reply from being trained.
_SWITCHES = ("weight", "Weight", "train", "trainable", "training", "loss", "loss_mask")
# Under any other key, such a word may switch either way.
_LIKE_A_MASK = re.compile(
    r"mask(s|ed|ing)?|(un)?train(ed|able|ing)?|loss|weight(s|ed)?|learn(able)?|supervised?"
    r"|ignored?|skip(ped)?|excluded?"
)
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_OPENS = re.compile(r"\s*(\[\s*)?\{")
_OPENS_CHAT = re.compile(r"""\s*\{\s*["']messages["']\s*:\s*\[\s*\{""")
_KEYS = {"role", "content", "parts", "from", "value", "tool_calls", "function_call"}
_KEYS |= {*_LABELS, *_SWITCHES, *REASONING_KEYS}


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Reference:
    """A picture that is not opened yet. Without a value, it is the next in its row's column."""

    value: Any
    field: str = option(compare=False)
    is_sound: bool = False


class Message(NamedTuple):
    role: str
    content: str
    trained: bool = False
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    # The speaker's `name` and the `tool_call_id`, for the templates that show them.
    labels: tuple[tuple[str, str], ...] = ()
    # For each `PICTURE` in the content: a `Reference`, and then its `Picture` or its `Sound`.
    pictures: tuple[Any, ...] = ()

    @property
    def texts(self) -> list[str]:
        """The content before, between and after the pictures."""
        return self.content.split(PICTURE) if self.pictures else [self.content]

    @property
    def parts(self) -> list[dict[str, str]]:
        """The content as a template takes it."""
        parts = list[dict[str, str]]()
        for number, text in enumerate(self.texts):
            parts += [{"type": "image"}] * bool(number)
            parts += [{"type": "text", "text": text}] * bool(text or not self.pictures)
        return parts


class Chat(NamedTuple):
    messages: tuple[Message, ...]
    tools: Sequence[Any] | None = None
    # More values for the template, such as `documents` or `enable_thinking`.
    variables: Mapping[str, Any] | None = None

    @property
    def pictures(self) -> list[Any]:
        return [picture for message in self.messages for picture in message.pictures]


def as_dict(message: Message) -> dict[str, Any]:
    """As transformers and TRL have a message."""
    turn: dict[str, Any] = {
        "role": message.role,
        "content": message.parts if message.pictures else message.content,
        **dict(message.labels),
    }
    functions = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
    calls = [{"type": "function", "function": function} for function in functions]
    return turn | ({"tool_calls": calls} if calls else {})


def parse_messages(value: object, field: str) -> tuple[Message, ...]:
    turns = fields.structure(value, field, list, "a list of messages")
    if not turns:
        fields.refuse(field, value, "a list of messages")
    if len(turns) > MOST_MESSAGES:
        raise BadRowError(
            f"{field} has {len(turns):,} messages.\nExpected {MOST_MESSAGES:,} at most."
        )
    messages = list[Message]()
    for index, turn in enumerate(turns):
        place = f"{field}[{index}]"
        if not isinstance(turn, dict):
            turn = fields.structure(turn, place, Mapping, "an object with role and content")
        for each in vendors.turns_in(turn, place):
            message = _message(each, place)
            if each.get("role", each.get("from")) == "tool_call" and _joins(messages, message):
                before = messages.pop()
                message = before._replace(calls=before.calls + message.calls)
            messages.append(message)
    return tuple(messages)


def _joins(messages: Sequence[Message], call: Message) -> bool:
    """ms-swift gives a reply's text, and each of its calls, a message of their own."""
    return bool(messages) and (messages[-1].role, messages[-1].trained) == (call.role, call.trained)


def holds_chat(value: object) -> bool:
    """Whether a string spells out a list of messages, or an object that has one as `messages`."""
    if not isinstance(value, str) or not _OPENS.match(value):
        return False
    try:
        found = fields.parsed(value)
    except (ValueError, RecursionError):
        return bool(_OPENS_CHAT.match(value))
    turns = found.get("messages") if isinstance(found, dict) else found
    return isinstance(turns, list) and bool(turns) and all(map(_is_message, turns))


def _is_message(turn: object) -> bool:
    if not isinstance(turn, dict):
        return False
    has_body = turn.keys() & {"content", "value", "parts", "tool_calls", "function_call"}
    return bool(has_body) and str(turn.get("role", turn.get("from"))).lower() in _ROLES


def parse_system(value: object, field: str) -> str:
    """A text; or Anthropic's list of parts, or Gemini's object that holds one."""
    if isinstance(value, Mapping) and "parts" in value:
        return _message(next(vendors.turns_in({**value, "role": "system"}, field)), field).content
    if isinstance(value, list):
        return _join_parts(value, field, "system")[0]
    return fields.text(value, field)


def unused_keys(value: object) -> list[str]:
    """Those of a list of messages that have a value, and that nothing reads."""
    turns = [turn for turn in value if isinstance(turn, Mapping)] if isinstance(value, list) else []
    return [key for turn in turns for key in turn if key not in _KEYS and turn[key] is not None]


def parse_tools(value: object, field: str) -> list[Any] | None:
    """Each in OpenAI's form, which templates expect: the schema under `function`."""
    if not value:
        return None
    tools = []
    for index, item in enumerate(fields.structure(value, field, list, "a list of tools")):
        tool = fields.plain(fields.structure(item, f"{field}[{index}]", Mapping, "a schema"), field)
        tools += vendors.tools_in(tool, f"{field}[{index}]")
    return tools or None


def _message(value: Mapping[str, Any], field: str) -> Message:
    role_key, key = ("role", "content") if "role" in value else ("from", "value")
    if role_key not in value:
        fields.refuse(field, value, "an object with role and content, or with from and value")
    spelled, content = value[role_key], value.get(key)
    role = _ROLES.get(spelled.strip().lower()) if isinstance(spelled, str) else None
    if role is None:
        fields.refuse(f"{field}.{role_key}", spelled, "system, user, assistant or tool")
    if len(value) == 2 and isinstance(content, str) and spelled not in _CALLING:
        return Message(role, fields.text(content, f"{field}.{key}"), role == "assistant")

    value = {name: None if fields.is_missing(item) else item for name, item in value.items()}
    content = value.get(key)
    _check_unread(value, value.keys() - _KEYS, field)
    for switch in _SWITCHES:
        if value.get(switch) not in (None, 0, 1):
            fields.refuse(f"{field}.{switch}", value[switch], "0 or 1")
    if spelled in _CALLING:
        calls, content = _calls(content, f"{field}.{key}"), ""
    else:
        name = "function_call" if value.get("function_call") else "tool_calls"
        calls = _calls(value[name], f"{field}.{name}") if value.get(name) else ()
    found = (fields.text(value[k], f"{field}.{k}") for k in REASONING_KEYS if value.get(k))
    reasoning, pictures = next(found, ""), list[Reference]()
    if (calls or reasoning) and role != "assistant":
        fields.refuse(f"{field}.{role_key}", spelled, "assistant, for tool calls or reasoning")
    if role == "tool" and isinstance(content, Mapping | list) and not _is_parts(content):
        content = fields.as_json(fields.plain(content, f"{field}.{key}"))
    elif isinstance(content, list):
        content, thought, pictures = _join_parts(content, f"{field}.{key}", role)
        reasoning = reasoning or thought
    elif content is None and (calls or reasoning):
        content = ""
    elif key not in value:
        fields.refuse(field, value, f'a message with "{key}"')
    labels = tuple((k, fields.text(value[k], f"{field}.{k}")) for k in _LABELS if value.get(k))
    trained = role == "assistant" and 0 not in map(value.get, _SWITCHES)
    content = fields.text(content, f"{field}.{key}")
    return Message(role, content, trained, reasoning, calls, labels, tuple(pictures))


def _check_unread(value: Mapping[str, Any], keys: Iterable[str], field: str) -> None:
    """Refuses what would change the training, if it were read."""
    for key in sorted((key for key in keys if not fields.is_blank(value[key])), key=str):
        if key in media.COLUMNS and media.holds_media(value[key]):
            fields.refuse(f"{field}.{key}", value[key], f"none: {media.TEXT_ALONE}")
        if any(_LIKE_A_MASK.fullmatch(word.lower()) for word in _WORDS.findall(str(key))):
            raise BadRowError(
                f'{field}.{key} looks like a mask, and kerasft does not read it.\nExpected "weight"'
                ": 0 on each whole reply that is not to be trained, and no such key."
            )


def _is_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, *media.COLUMNS, "input_image", "input_audio")
    return any(isinstance(part, Mapping) and part.get("type") in kinds for part in content)


def _join_parts(parts: list[Any], field: str, role: str) -> tuple[str, str, list[Reference]]:
    """The text, the reasoning and the pictures."""
    text, reasoning, pictures = [], [], dict[int, Reference]()
    for index, part in enumerate(parts):
        place = f"{field}[{index}]"
        if not isinstance(part, Mapping):
            text.append(fields.text(part, place))
            continue
        if (kind := part.get("type") or "text") in _TEXT_PARTS:
            _check_unread(part, part.keys() - {"type", "text"}, place)
            text.append(fields.text(part.get("text"), f"{place}.text"))
        elif kind in REASONING_KEYS:
            reasoning.append(fields.text(part.get(kind, part.get("text")), f"{place}.{kind}"))
        elif kind in _PICTURE_PARTS and role in ("user", "tool"):
            pictures[len(text)] = Reference(_picture_of(part), place)
            text.append("")
        elif kind in ("audio", "input_audio") and role == "user":
            pictures[len(text)] = Reference(_picture_of(part), place, is_sound=True)
            text.append("")
        else:
            fields.refuse(f"{place}.type", kind, "text, or in a user's turn image")
    if pictures:
        require_no_mark("".join(text), field)
        text = [PICTURE if index in pictures else each for index, each in enumerate(text)]
    return "".join(text), "".join(reasoning), list(pictures.values())


def _picture_of(part: Mapping[str, Any]) -> Any:
    """As transformers, OpenAI or Anthropic has it."""
    part = (
        source
        if isinstance(source := part.get("source", part.get("input_audio")), Mapping)
        else part
    )
    if encoded := part.get("base64") or part.get("data"):
        return encoded if str(encoded).startswith("data:") else f"data:;base64,{encoded}"
    values = (part.get(key) for key in ("image", "image_url", "audio", "url", "path"))
    return next((value for value in values if not fields.is_blank(value)), None)


def require_no_mark(text: str, field: str) -> None:
    if PICTURE in text:
        raise BadRowError(
            f"{field} has a picture and {PICTURE!a}, which Unicode sets aside as not a character."
            "\nExpected text without it."
        )


def _calls(value: object, field: str) -> tuple[Call, ...]:
    found = fields.structure(value, field, list | Mapping, "a list of tool calls")
    if isinstance(found, Mapping):
        return (_call(found, field),)
    return tuple(_call(call, f"{field}[{index}]") for index, call in enumerate(found))


def _call(value: object, field: str) -> Call:
    expected = "an object with name and arguments"
    call = function = fields.structure(value, field, Mapping, expected)
    identity = fields.optional_text(call.get("id"), f"{field}.id")
    if call.get("function"):
        field += ".function"
        function = fields.structure(call["function"], field, Mapping, expected)
    if not (name := fields.optional_text(function.get("name"), f"{field}.name")).strip():
        fields.refuse(f"{field}.name", function.get("name"), "the tool's name")
    key = "parameters" if "parameters" in function and "arguments" not in function else "arguments"
    arguments = fields.structure(function.get(key) or {}, f"{field}.{key}", Mapping, "an object")
    return Call(name, fields.plain(arguments, f"{field}.{key}"), identity)

"""One form for a chat, and the readers of OpenAI's, transformers' and ShareGPT's spellings."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kerasft.data import fields
from kerasft.data.sources.parts import BadRowError

MOST_MESSAGES = 10_000
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
# Data and templates each use one of these.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_LABELS = ("name", "tool_call_id")
# Any of these at 0 or false keeps a reply from being trained.
_SWITCHES = ("weight", "Weight", "train", "training", "loss", "loss_mask")
_KEYS = {"role", "content", "from", "value", "tool_calls", "function_call"}
_KEYS |= {*_LABELS, *_SWITCHES, *REASONING_KEYS}


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    id: str = ""


class Message(NamedTuple):
    role: str
    content: str
    trained: bool = False
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    # The speaker's `name` and the `tool_call_id`, for the templates that show them.
    labels: tuple[tuple[str, str], ...] = ()


class Chat(NamedTuple):
    messages: tuple[Message, ...]
    tools: Sequence[Any] | None = None
    # More values for the template, such as `documents` or `enable_thinking`.
    variables: Mapping[str, Any] | None = None


def parse_messages(value: object, field: str) -> tuple[Message, ...]:
    turns = fields.structure(value, field, list, "a list of messages")
    if not turns:
        fields.refuse(field, value, "a list of messages")
    if len(turns) > MOST_MESSAGES:
        raise BadRowError(
            f"{field} has {len(turns):,} messages.\nExpected {MOST_MESSAGES:,} at most."
        )
    return tuple([_message(turn, f"{field}[{index}]") for index, turn in enumerate(turns)])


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
        if "function" not in tool and "name" in tool:
            tool = {"type": tool.pop("type", "function"), "function": tool}
        tools.append(tool)
    return tools or None


def _message(value: Any, field: str) -> Message:
    if not isinstance(value, dict):
        value = fields.structure(value, field, Mapping, "an object with role and content")
    role_key, key = ("role", "content") if "role" in value else ("from", "value")
    if role_key not in value:
        fields.refuse(field, value, "an object with role and content, or with from and value")
    spelled, content = value[role_key], value.get(key)
    role = _ROLES.get(spelled.strip().lower()) if isinstance(spelled, str) else None
    if role is None:
        fields.refuse(f"{field}.{role_key}", spelled, "system, user, assistant or tool")
    if len(value) == 2 and isinstance(content, str) and spelled != "function_call":
        return Message(role, fields.text(content, f"{field}.{key}"), role == "assistant")

    for switch in _SWITCHES:
        if value.get(switch) not in (None, 0, 1):
            fields.refuse(f"{field}.{switch}", value[switch], "0 or 1")
    if spelled == "function_call":
        calls, content = _calls(content, f"{field}.{key}"), ""
    else:
        name = "function_call" if value.get("function_call") else "tool_calls"
        calls = _calls(value[name], f"{field}.{name}") if value.get(name) else ()
    found = (fields.text(value[k], f"{field}.{k}") for k in REASONING_KEYS if value.get(k))
    reasoning = next(found, "")
    if (calls or reasoning) and role != "assistant":
        fields.refuse(f"{field}.{role_key}", spelled, "assistant, for tool calls or reasoning")
    if role == "tool" and isinstance(content, Mapping | list) and not _is_parts(content):
        content = fields.as_json(fields.plain(content, f"{field}.{key}"))
    elif isinstance(content, list):
        content, thought = _join_parts(content, f"{field}.{key}")
        reasoning = reasoning or thought
    elif content is None and (calls or reasoning):
        content = ""
    elif key not in value:
        fields.refuse(field, value, f'a message with "{key}"')
    labels = tuple((k, fields.text(value[k], f"{field}.{k}")) for k in _LABELS if value.get(k))
    trained = role == "assistant" and 0 not in map(value.get, _SWITCHES)
    return Message(role, fields.text(content, f"{field}.{key}"), trained, reasoning, calls, labels)


def _is_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, "image", "image_url")
    return any(isinstance(part, Mapping) and part.get("type") in kinds for part in content)


def _join_parts(parts: list[Any], field: str) -> tuple[str, str]:
    """The text, and the reasoning."""
    text, reasoning = [], []
    for index, part in enumerate(parts):
        place = f"{field}[{index}]"
        kind = part.get("type", "text") if isinstance(part, Mapping) else None
        if kind is None:
            text.append(fields.text(part, place))
        elif kind in _TEXT_PARTS:
            text.append(fields.text(part.get("text"), f"{place}.text"))
        elif kind in REASONING_KEYS:
            reasoning.append(fields.text(part.get(kind, part.get("text")), f"{place}.{kind}"))
        else:
            fields.refuse(f"{place}.type", kind, "text: kerasft trains on text alone")
    return "".join(text), "".join(reasoning)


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

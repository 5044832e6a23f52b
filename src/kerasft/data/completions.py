"""Makes a chat, or a prompt with its completion, from a row's columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kerasft.data import fields
from kerasft.data.chats.messages import Chat, Message, parse_messages, parse_tools
from kerasft.data.sources.parts import MessagesCell

# Each value with the name of its column, for messages.
Found = Mapping[str, tuple[Any, str]]


class Pair(NamedTuple):
    prompt: str
    completion: str
    # Goes between them if the model has no chat template.
    separator: str = ""
    # Whether they are joined as they are, even if it has one.
    is_plain: bool = False


def chat_of(messages: tuple[Message, ...], found: Found) -> Chat:
    if "system" in found:
        system = Message("system", fields.text(*found["system"]))
        if messages[0].role != "system":
            messages = system, *messages
        elif messages[0].content != system.content:
            fields.refuse(found["system"][1], system.content, "nothing: the chat has a system turn")
    variables = {}
    if "chat_template_kwargs" in found:
        variables = fields.structure(*found["chat_template_kwargs"], Mapping, "an object")
    if "documents" in found:
        variables = {
            **variables,
            "documents": fields.structure(*found["documents"], list, "a list"),
        }
    tools = parse_tools(*found["tools"]) if "tools" in found else None
    return Chat(messages, tools, fields.plain(variables, "the template's values"))


def pair_of(found: Found, separator: str = "") -> Pair | Chat:
    prompt, completion = found["prompt"], found["completion"]
    is_chat = [isinstance(value, list | MessagesCell) for value, _ in (prompt, completion)]
    if is_chat[0]:
        before = tuple(turn._replace(trained=False) for turn in parse_messages(*prompt))
    else:
        text = fields.text(*prompt)
        if "input" in found and (more := fields.text(*found["input"])).strip():
            text += f"\n\n{more}"
        if found.keys() <= {"prompt", "completion", "input"} and not is_chat[1]:
            return Pair(text, fields.text(*completion), separator)
        before = (*_history(found), Message("user", text))
    if is_chat[1]:
        return chat_of(before + parse_messages(*completion), found)
    reasoning = fields.text(*found["reasoning"]) if "reasoning" in found else ""
    return chat_of(
        (*before, Message("assistant", fields.text(*completion), True, reasoning)), found
    )


def _history(found: Found) -> list[Message]:
    """Alpaca's earlier turns, which are trained too."""
    expected, messages = "a list of [prompt, reply] pairs", []
    value, column = found.get("history", ([], ""))
    for index, pair in enumerate(fields.structure(value, column, list, expected)):
        if not isinstance(pair, list) or len(pair) != 2:
            fields.refuse(column, value, expected)
        asked, reply = (fields.text(text, f"{column}[{index}]") for text in pair)
        messages += [Message("user", asked), Message("assistant", reply, True)]
    return messages

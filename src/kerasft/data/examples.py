"""Turns a row into an example, by its layout."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerasft.data import fields
from kerasft.data.chats.messages import Chat, Message, parse_messages, parse_tools
from kerasft.data.layouts import Layout, listed
from kerasft.data.sources.parts import BadRowError, MessagesCell, Passage
from kerasft.data.store import Tokens

_IGNORED_LABEL = -100


class Pair(NamedTuple):
    prompt: str
    completion: str
    # Goes between them if the model has no chat template.
    separator: str = ""


Example = Chat | Pair | Passage | Tokens


def example_of(row: Mapping[Any, Any], layout: Layout) -> Example:
    # Each value with the name of its column, for messages.
    found = {}
    for name, column in layout.needed.items():
        if column not in row:
            raise BadRowError(
                f'there is no "{column}".\nThis row has: {listed(row)}; the others are '
                f"{layout.name}."
            )
        found[name] = row[column], column
    for name, column in layout.optional.items():
        if column in row and row[column] not in (None, "", [], {}):
            found[name] = row[column], column
    if "messages" in found:
        return _chat(parse_messages(*found["messages"]), found)
    if "prompt" in found:
        return _pair(found, "\n\n" if layout.name == "Alpaca" else "")
    if "input_ids" in found:
        return _tokens(found)
    value, column = found["text"]
    if isinstance(value, Passage):
        return value._replace(text=fields.text(value.text, column))
    return Passage(fields.text(value, column))


_Found = Mapping[str, tuple[Any, str]]


def _chat(messages: tuple[Message, ...], found: _Found) -> Chat:
    if len(found) == 1:
        return Chat(messages)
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


def _pair(found: _Found, separator: str) -> Pair | Chat:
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
        return _chat(before + parse_messages(*completion), found)
    reasoning = fields.text(*found["reasoning"]) if "reasoning" in found else ""
    return _chat((*before, Message("assistant", fields.text(*completion), True, reasoning)), found)


def _history(found: _Found) -> list[Message]:
    """Alpaca's earlier turns, which are trained too."""
    expected, messages = "a list of [prompt, reply] pairs", []
    value, column = found.get("history", ([], ""))
    for index, pair in enumerate(fields.structure(value, column, list, expected)):
        if not isinstance(pair, list) or len(pair) != 2:
            fields.refuse(column, value, expected)
        asked, reply = (fields.text(text, f"{column}[{index}]") for text in pair)
        messages += [Message("user", asked), Message("assistant", reply, True)]
    return messages


def _tokens(found: _Found) -> Tokens:
    ids, column = _integers(*found["input_ids"]), found["input_ids"][1]
    if ids.min() < 0 or ids.max() >= 2**31:
        fields.refuse(column, found["input_ids"][0], "token ids, from 0")
    beside = {name: _integers(*found[name]) for name in found if name != "input_ids"}
    for name, values in beside.items():
        allowed = (ids, _IGNORED_LABEL) if name == "labels" else (0, 1)
        if len(values) != len(ids):
            raise BadRowError(
                f"{found[name][1]} has {len(values):,} values, and {column} {len(ids):,}.\n"
                "Expected one for each token."
            )
        if len(wrong := np.flatnonzero((values != allowed[0]) & (values != allowed[1]))):
            expected = "that token's own id, not shifted, or -100" if name == "labels" else "0 or 1"
            fields.refuse(f"{found[name][1]}[{wrong[0]}]", int(values[wrong[0]]), expected)
    everything = np.ones(len(ids), int)
    trained = (beside.get("labels", ids) == ids) & (beside.get("mask", everything) == 1)
    kept = beside.get("attention_mask", everything) == 1
    return Tokens(ids[kept].astype(np.int32), trained[kept]).part(0, len(ids))


def _integers(value: object, column: str) -> NDArray[np.int64]:
    items = fields.structure(value, column, list, "a list of whole numbers")
    if not items or not set(map(type, items)) <= {int, bool} or max(map(abs, items)) >= 2**63:
        fields.refuse(column, value, "a list of whole numbers")
    return np.array(items, np.int64)

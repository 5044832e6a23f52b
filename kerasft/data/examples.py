"""Turns a row into an example, by its layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerasft.data import fields, media, preferences
from kerasft.data.chats.messages import Chat, parse_messages
from kerasft.data.completions import Found, Pair, chat_of, pair_of, require_reply
from kerasft.data.layouts import Layout, listed, simple
from kerasft.data.pictures.placing import Gallery, placed
from kerasft.data.preferences import Preference
from kerasft.data.sources.base import BadRowError, Passage
from kerasft.data.store import Tokens

_IGNORED_LABEL = -100


Example = Chat | Pair | Passage | Tokens | Preference


def example_of(row: Mapping[Any, Any], layout: Layout, gallery: Gallery | None = None) -> Example:
    """Without a `gallery`, a picture is refused."""
    found = {}
    for name, column in layout.needed.items():
        if column not in row:
            raise BadRowError(
                f'there is no "{column}".\nThis row has: {listed(row)}; the others are '
                f"{layout.name}."
            )
        found[name] = row[column], column
    for name, column in layout.optional.items():
        # A pair's prompt is kept even if it is missing, for the fault to name it.
        if column in row and (name == "prompt" or not fields.is_blank(row[column])):
            found[name] = row[column], column
    has_replies = not found.keys() & {"text", "input_ids"}
    gallery = gallery if has_replies else None
    others = {k: v for k, v in row.items() if k not in layout.columns.values()}
    for column in others:
        if media.is_unseen(simple(column), bool(gallery), bool(gallery and gallery.hears)):
            media.refuse_media(row, column, found, has_replies and layout.is_guessed)
    example, given = _example(found, layout), gallery.media(others) if gallery else []
    if isinstance(example, Preference):
        example = example._replace(sides=tuple(placed(s, given, gallery) for s in example.sides))
    elif isinstance(example, Chat | Pair):
        example = placed(example, given, gallery)
    replying = (found[name][1] for name in ("chosen", "completion", "messages") if name in found)
    # An empty reply may well be the rejected one, or labelled false.
    if isinstance(example, Preference) and example.label >= 0:
        require_reply(example.sides[0], next(replying))
    elif isinstance(example, Chat | Pair):
        require_reply(example, next(replying))
    return example


def _example(found: Found, layout: Layout) -> Example:
    if "chosen" in found:
        return preferences.compared(found)
    if "label" in found:
        return preferences.labelled(found)
    if "messages" in found:
        return chat_of(parse_messages(*found["messages"]), found)
    if "prompt" in found:
        return pair_of(found, "\n\n" if layout.name == "Alpaca" else "")
    if "input_ids" in found:
        return _tokens(found)
    value, column = found["text"]
    if isinstance(value, Passage):
        return value._replace(text=fields.text(value.text, column))
    return Passage(fields.text(value, column))


def _tokens(found: Found) -> Tokens:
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

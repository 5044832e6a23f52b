"""Finds a row's pictures, in its columns or among its messages' parts, and gives each its turn."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kerasft._internal.notices import count
from kerasft.data import fields, media
from kerasft.data.chats.messages import PICTURE, Chat, Message, Reference, require_no_mark
from kerasft.data.completions import Pair
from kerasft.data.layouts import simple
from kerasft.data.pictures.picture import Picture
from kerasft.data.sounds import placing as sounds
from kerasft.data.sounds.sound import Sound
from kerasft.data.sources.base import BadRowError

# How LLaVA's data, and much since, marks a picture's place in a text.
_TAG = "<image>"
NONE = "none"


class Gallery(NamedTuple):
    """Where the pictures of a source's rows are."""

    # What paths start from. `None` refuses them.
    folder: Path | None
    # The user's choice. `none` leaves all the pictures out.
    column: str | None = None
    # Whether the model takes sound too.
    hears: bool = False
    # If set, a row that has a picture or a sound is a bad one, for this reason.
    refusal: str = ""

    def column_of(self, row: Mapping[Any, Any]) -> str | None:
        if self.column:
            named = (name for name in row if simple(name) == simple(self.column))
            return None if self.column == NONE else next(named, None)
        found = (name for name in row if simple(name) in media.PICTURE_COLUMNS)
        filled = (name for name in found if media.holds_media(row[name]))
        return min(filled, key=lambda name: media.PICTURE_COLUMNS.index(simple(name)), default=None)

    def media(self, row: Mapping[Any, Any]) -> list[Picture | Sound]:
        if self.refusal and self.hears and sounds.columns_of(row):
            raise BadRowError(self.refusal)
        return [*self.pictures(row), *(sounds.in_row(row, self.folder) if self.hears else ())]

    def pictures(self, row: Mapping[Any, Any]) -> list[Picture]:
        """Those in its column."""
        if not (column := self.column_of(row)) or fields.is_blank(value := row[column]):
            return []
        if self.refusal:
            raise BadRowError(self.refusal)
        if isinstance(value, str) and value.lstrip().startswith(("['", '["', "[]")):
            value = fields.structure(value, column, list, "a list of pictures")
        items = enumerate(value) if isinstance(value, list) else ()
        named = [(each, f"{column}[{number}]") for number, each in items] or [(value, column)]
        try:
            return [Picture.of(*each, self.folder) for each in named]
        except BadRowError as error:
            fix = f" To leave every row's pictures out, give --columns image={NONE}."
            raise type(error)(f"{error}{fix * (not self.column)}") from None


def placed(
    example: Chat | Pair, given: Sequence[Picture | Sound], gallery: Gallery | None
) -> Chat | Pair:
    if gallery and gallery.refusal and isinstance(example, Chat) and example.pictures:
        raise BadRowError(gallery.refusal)
    example, named = sounds.taken_out(example)
    if gallery and gallery.column == NONE:
        example = _without_pictures(example)
    if named and not (gallery and gallery.hears):
        raise BadRowError(f"{named[0].field} is a sound.\nExpected none: this model hears nothing.")
    example = _with_pictures(example, [x for x in given if isinstance(x, Picture)], gallery)
    heard = [each for each in given if isinstance(each, Sound)]
    return sounds.put_in(example, named, heard, gallery.folder) if gallery else example


def _without_pictures(example: Chat | Pair) -> Chat | Pair:
    if isinstance(example, Pair):
        return example._replace(prompt=example.prompt.replace(_TAG, ""))
    turns = (
        turn._replace(content="".join(turn.texts).replace(_TAG, ""), pictures=())
        if turn.role in ("user", "tool")
        else turn
        for turn in example.messages
    )
    return example._replace(messages=tuple(turns))


def _with_pictures(
    example: Chat | Pair, given: Sequence[Picture], gallery: Gallery | None
) -> Chat | Pair:
    """With its pictures opened. Those that are `given` fill the parts that name none."""
    if isinstance(example, Pair):
        if not given:
            return example
        if example.is_plain:
            raise BadRowError(
                "this row has pictures, and no prompt to put them in.\nExpected a column with it."
            )
        reply = Message("assistant", example.completion, trained=True)
        example = Chat((Message("user", example.prompt), reply))
    if not given and not example.pictures:
        return example
    if not gallery:
        name = example.pictures[0].field
        raise BadRowError(f"{name} is a picture.\nExpected text: {media.TEXT_ALONE}.")
    messages = example.messages if example.pictures else _with_places(example.messages, len(given))
    wanted = sum(each.value is None for message in messages for each in message.pictures)
    if wanted != len(given) and (wanted or len(given) != len(example.pictures)):
        raise BadRowError(
            f"this row has {count(len(given), 'picture')}, and its messages have places for "
            f"{wanted}.\nExpected one for each."
        )
    rest, folder = iter(given), gallery.folder

    def opened(each: Reference) -> Picture:
        return next(rest) if each.value is None else Picture.of(each.value, each.field, folder)

    turns = (turn._replace(pictures=tuple(map(opened, turn.pictures))) for turn in messages)
    return example._replace(messages=tuple(turns))


def _with_places(messages: Sequence[Message], pictures: int) -> Sequence[Message]:
    """At the tags in the user's turns; or else, as in TRL, before the first one's text."""
    users = [turn for turn, message in enumerate(messages) if message.role == "user"]
    if not users:
        raise BadRowError(
            "this row has pictures, and no user's turn.\nExpected one to put them in."
        )
    found, tagged = list(messages), [turn for turn in users if _TAG in messages[turn].content]
    for turn in tagged or users[:1]:
        require_no_mark(text := messages[turn].content, f"message {turn}")
        text = text.replace(_TAG, PICTURE) if tagged else PICTURE * pictures + text
        places = (Reference(None, f"message {turn}"),) * text.count(PICTURE)
        found[turn] = messages[turn]._replace(content=text, pictures=places)
    return found

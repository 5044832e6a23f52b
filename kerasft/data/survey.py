"""Decides a file's layout from all of its rows, so that their order never matters.

The rows share a form, such as chats or preference pairs. Within it, each is read by the columns
that it has itself.
"""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from kerasft._internal.errors import InputError
from kerasft.data import layouts
from kerasft.data.layouts import FORMS, Layout
from kerasft.data.shapes import BLANK, CHATS, Cell, cell_of
from kerasft.data.sources.base import BadRowError, Row

_Key = tuple[tuple[Any, Cell], ...]


class Survey:
    """Takes every row through `add`. After `settle`, it gives each its layout."""

    def __init__(self, columns: Mapping[str, str] | None, columns_are_optional: bool) -> None:
        self._columns, self._columns_are_optional = columns, columns_are_optional
        self._known = layouts.known_columns(columns)
        self._counts = collections.Counter[_Key]()
        self._examples: dict[_Key, Row] = {}
        self._layouts: dict[_Key, Layout] = {}
        self._beyond: dict[_Key, Layout] = {}
        self.uses_given_columns = False

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, row: Row) -> None:
        self._counts[key := self._key(row.value)] += 1
        self._examples.setdefault(key, row)

    def tally(self) -> list[Any]:
        """What `add` has counted, as JSON."""
        return [[[(name, cell.name) for name, cell in key], n] for key, n in self._counts.items()]

    def add_tally(self, tally: Iterable[Any]) -> None:
        """It comes without its rows, so an error of `settle` would not show one."""
        for cells, rows in tally:
            self._counts[key := tuple((name, Cell[cell]) for name, cell in cells)] += rows
            self._examples.setdefault(key, Row("", dict(key)))

    def _key(self, row: Mapping[Any, Any]) -> _Key:
        known = (column for column in row if layouts.simple(column) in self._known)
        return tuple([(column, cell_of(row[column])) for column in known])

    def settle(self, has_header: bool) -> None:
        """`has_header` says that the names of the columns came from a table's first line."""
        found = self._by_given_columns()
        self.uses_given_columns = bool(found)
        if not found and (self._columns_are_optional or not self._columns):
            found = self._by_guessing()
        if not found:
            place, value, _ = next(iter(self._examples.values()))
            raise layouts.unrecognised(place, value, self._columns, has_header)
        found = _without_lost_prompts(found)
        # A row that fits no layout is refused for what it lacks of the commonest.
        self._usual = found[self._commonest(found)]
        self._layouts = {key: found.get(key, self._usual) for key in self._counts}
        if prompted := [key for key in found if "prompt" in found[key].needed]:
            self._require_prompts(found[self._commonest(prompted)].needed["prompt"])

    def _commonest(self, keys: Iterable[_Key]) -> _Key:
        return max(keys, key=lambda key: (self._counts[key], repr(key)))

    def _by_given_columns(self) -> dict[_Key, Layout]:
        """A column that is not needed may be absent from some rows, but not from all."""
        columns = self._columns
        present = {layouts.simple(column) for key in self._counts for column, _ in key}
        if not columns or not present.issuperset(map(layouts.simple, columns.values())):
            return {}
        return {key: found for key in self._counts if (found := layouts.given(dict(key), columns))}

    def _by_guessing(self) -> dict[_Key, Layout]:
        own = {key: layouts.candidates(dict(key), None) for key in self._counts}
        # Taken for examples to imitate, preferences would teach their bad replies.
        judged = {key: found for key, found in own.items() if found and found[0].kind != "demos"}
        votes = collections.Counter[int]()
        for key, layout in self._unambiguous(judged or own).items():
            votes[layout.form] += self._counts[key]
        if not votes:
            return {}
        form = FORMS[max(sorted(votes), key=votes.__getitem__)]
        return self._unambiguous({key: layouts.guessed(dict(key), [form]) for key in own})

    def _unambiguous(self, candidates: Mapping[_Key, list[Layout]]) -> dict[_Key, Layout]:
        for key, found in candidates.items():
            if len(found) > 1:
                raise layouts.ambiguous(self._examples[key].place, self._examples[key].value, found)
        return {key: found[0] for key, found in candidates.items() if found}

    def _require_prompts(self, column: str) -> None:
        """Among pairs with prompts, two texts without one are replies, not whole transcripts."""
        for key, layout in self._layouts.items():
            is_bare = layout.kind == "pairs" and "prompt" not in layout.columns
            if is_bare and dict(key).get(layout.needed["chosen"]) not in CHATS:
                self._layouts[key] = replace(layout, needed={**layout.needed, "prompt": column})

    def layout_of(self, row: Mapping[Any, Any]) -> Layout:
        key = self._key(row)
        if key not in self._layouts:  # A source that draws its rows at random may give a new one.
            self._layouts[key] = self._fitted(key) or self._usual
        return self._layouts[key]

    def layout_beyond(self, row: Row) -> Layout:
        """For a stream's row, of which the survey has seen only a sample."""
        key = self._key(row.value)
        if key not in self._counts and key not in self._beyond:
            alone = Survey(self._columns, self._columns_are_optional)
            alone.add(row)
            is_given = bool(self._columns) and self.uses_given_columns
            if is_given or not layouts.candidates(dict(key), None):
                return self.layout_of(row.value)
            try:
                alone.settle(has_header=False)
            except InputError as error:
                raise BadRowError(str(error).removeprefix(f"{row.place}: ")) from None
            self._beyond[key] = alone._usual
        if (layout := self._beyond.get(key) or self.layout_of(row.value)).kind != "demos":
            raise BadRowError(f"this row holds {layout.name}, and the stream examples to imitate.")
        return layout

    def _fitted(self, key: _Key) -> Layout | None:
        if self._columns and self.uses_given_columns:
            return layouts.given(dict(key), self._columns)
        found = layouts.guessed(dict(key), [FORMS[self._usual.form]])
        return found[0] if len(found) == 1 else None

    def found(self) -> list[Layout]:
        """The commonest comes first."""
        return [self._usual, *self._layouts.values()]

    def wants_template(self) -> bool:
        """Whether any row is a chat, or in a layout that stands for one."""
        return any(layout.is_chat(dict(key)) for key, layout in self._layouts.items())


def _without_lost_prompts(found: Mapping[_Key, Layout]) -> dict[_Key, Layout]:
    """A row that lacks the others' `instruction` does not get an empty `input` for its prompt."""
    columns = {key: layout.needed.get("prompt") for key, layout in found.items()}
    filled = {column for key, column in columns.items() if dict(key).get(column) not in BLANK}
    return {key: layout for key, layout in found.items() if not filled or columns[key] in filled}

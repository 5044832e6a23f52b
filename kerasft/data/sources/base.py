"""What all readers share: a row, the file or object that it comes from, and the limits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from kerasft._internal.errors import InputError

UNNAMED = "the data"
LONGEST_ROW = 2**24
DEEPEST_ROW = 100
TOO_LONG = f"this row has over {LONGEST_ROW:,} characters.\nExpected a shorter one: split it."
TOO_DEEP = f"this row is nested over {DEEPEST_ROW} levels deep.\nExpected a flatter one."

# From a table's possible header to the number of its names that a layout would use.
HeaderTest = Callable[[Sequence[str]], int]


class BadRowError(InputError):
    """One row cannot be used. The loader adds the place to the message, or skips the row."""


class Row(NamedTuple):
    place: str
    value: Any
    # Why the row could not be read, in which case it has no value.
    fault: str | None = None


class EmptyCell(str):
    """A table cannot say whether an empty cell is an empty text or a missing one."""


class MessagesCell(str):
    """A table's cell that looks like a list of messages. Other formats hold a list as one."""


class ClassName(str):
    """A `ClassLabel`, which remembers the number that it was stored as."""

    number: int

    def __new__(cls, name: str, number: int = -1) -> "ClassName":
        made = super().__new__(cls, name)
        made.number = number
        return made


class Format(NamedTuple):
    """What the user said of their files, where a file cannot say it."""

    encoding: str | None = None
    header: bool = True


NOTHING_SAID = Format()


class Passage(NamedTuple):
    """A stretch of a text that is too long to tokenize at once."""

    text: str
    is_first: bool = True
    is_last: bool = True


@dataclass
class Shard:
    """One file, or one Python object."""

    name: str
    # What the reader assumed or passed over, for the user.
    notes: list[str] = field(default_factory=list, kw_only=True)
    # Whether `rows` took the columns' names from a line of a table.
    has_header: bool = field(default=False, init=False)

    @property
    def folder(self) -> Path | None:
        """What the paths in its rows start from, unless they are a stranger's."""
        return Path()

    def rows(self, is_header: HeaderTest, said: Format = NOTHING_SAID) -> Iterator[Row]:
        raise NotImplementedError

    def share_read(self) -> float | None:
        """How far `rows` has got, from 0 to 1, if the end is known."""
        raise NotImplementedError


@dataclass(frozen=True)
class DataSource:
    """What the user named as one piece of data."""

    name: str
    parts: Sequence[Shard]
    # The split that the parts are, if the source has splits.
    split: str | None = None

    def renamed(self, name: str) -> "DataSource":
        """Several unnamed objects could not be told apart."""
        if self.name != UNNAMED:
            return self
        return replace(self, name=name, parts=[replace(part, name=name) for part in self.parts])

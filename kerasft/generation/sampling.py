"""How tokens are drawn, and where a reply ends."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kerasft._internal.errors import InputError, require_at_least


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        for name, least in ("temperature", 0), ("top_k", 1), ("min_p", 0):
            require_at_least(name, getattr(self, name), least)
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1. Received: {self.top_p}.")
        if self.min_p > 1:
            raise InputError(f"min_p must be from 0 to 1. Received: {self.min_p}.")
        if not 0 < self.repetition_penalty < math.inf:
            raise InputError(
                "repetition_penalty must be a number above 0, and 1 for none. "
                f"Received: {self.repetition_penalty}."
            )
        if self.filters and not self.temperature:
            raise InputError(
                "top_k, top_p and min_p apply to sampling. Give a temperature above 0 too."
            )

    @property
    def filters(self) -> bool:
        return bool(self.top_k or self.top_p < 1 or self.min_p)


@dataclass(frozen=True)
class Stops:
    """What ends a reply: one of those tokens, or one of those strings in its text."""

    ids: Sequence[int] = ()
    strings: Sequence[str] = ()
    decode: Callable[[Sequence[int]], str] = str

    def __post_init__(self) -> None:
        given: Any = [self.strings] if isinstance(self.strings, str) else self.strings
        if not (isinstance(given, Sequence) and all(s and isinstance(s, str) for s in given)):
            raise InputError(
                f"stop_strings must be strings that are not empty. Received: {self.strings!r}."
            )
        object.__setattr__(self, "strings", tuple(given))

    def end(self, reply: Sequence[int]) -> bool:
        """Whether the latest token ends it."""
        if reply[-1] in self.ids or not self.strings:
            return reply[-1] in self.ids
        # A token has a byte at least, and the first of any few may lose its leading space.
        tail = self.decode(reply[-max(len(string.encode()) for string in self.strings) - 1 :])
        return any(string in tail for string in self.strings)

    def before(self, text: str) -> str:
        """What precedes the first of the strings."""
        return text[: min(map(text.find, filter(text.__contains__, self.strings)), default=None)]

    def certain(self, text: str) -> str:
        """The same, and without an end that may yet become one of them."""
        starts = [string[:size] for string in self.strings for size in range(1, len(string))]
        undecided = max((len(start) for start in starts if text.endswith(start)), default=0)
        return min(self.before(text), text[: len(text) - undecided], key=len)

"""A classifier's outputs, and how the labels that people write are matched with them."""

import collections
import functools
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from kerasft._internal.errors import InputError, require_one_of, suggest
from kerasft.data.layouts import listed

# As transformers has them.
Problem = Literal["single_label_classification", "multi_label_classification", "regression"]
SINGLE, MULTI, REGRESSION = get_args(Problem)
_BETWEEN_LABELS = re.compile(r"[,;|]")
_WITH_COMMA = re.compile(r"-?[\d.]+,[\d.]+")


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    problem_type: Problem

    def __post_init__(self) -> None:
        require_one_of("problem_type", self.problem_type, get_args(Problem))
        if len(self.names) < 1 + (self.problem_type == SINGLE):
            raise InputError(
                f"A classifier needs two classes or more. Received: {listed(self.names)}. Name "
                "the others too, or use problem_type regression for a number."
            )
        if len(set(self.names)) < len(self.names):
            raise InputError(f"Each class needs its own name. Received: {listed(self.names)}.")

    @classmethod
    def named(cls, names: Iterable[Any] | int, problem_type: Any = None) -> "Classes":
        """By default, one output is a number, and several are the classes of one label."""
        own = [f"LABEL_{n}" for n in range(names)] if isinstance(names, int) else [*map(str, names)]
        return cls(tuple(own), problem_type or (REGRESSION if len(own) == 1 else SINGLE))

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> "Classes":
        listed_names = {int(n): name for n, name in (config.get("id2label") or {}).items()}
        names = [name for _, name in sorted(listed_names.items())] or config.get("num_labels", 2)
        return cls.named(names, config.get("problem_type"))

    def as_config(self) -> dict[str, Any]:
        return {
            "id2label": {str(number): name for number, name in enumerate(self.names)},
            "label2id": {name: number for number, name in enumerate(self.names)},
            "problem_type": self.problem_type,
        }

    @classmethod
    def of_labels(cls, labels: Sequence[Any], problem_type: Any = None) -> "Classes":
        """Lists are several labels, and numbers are classes unless any has a fraction."""
        if width := _indicator_width(labels):
            return cls.named(width, problem_type or MULTI)
        width, numbers = _vectors(labels)
        has_fractions = not all(number.is_integer() for number in numbers)
        if width and (problem_type == REGRESSION or (has_fractions and not problem_type)):
            return cls.named(width, REGRESSION)
        single = {_key(label) for label in labels if isinstance(label, str)}
        if not problem_type:
            _require_no_stray(single)
        parts = [_parts(label) for label in labels]
        # A name may have a comma in it. Then its parts are not labels by themselves.
        are_several = any(len(own) > 1 and {*map(_key, own)} <= single for own in parts)
        are_several |= any(isinstance(label, tuple) for label in labels)
        if not problem_type and not are_several:
            _require_no_lone_part(labels, single)
        if not problem_type and not are_several and all(isinstance(key, float) for key in single):
            problem_type = SINGLE if all(float(key).is_integer() for key in single) else REGRESSION
        problem_type = problem_type or (MULTI if are_several else SINGLE)
        if problem_type == REGRESSION:
            return cls.named(1)
        is_whole = [isinstance(label, str) and problem_type == SINGLE for label in labels]
        every = zip(labels, parts, is_whole, strict=True)
        counts = collections.Counter(
            n for label, own, whole in every for n in ([label] if whole else own)
        )
        # Of the spellings of one name, the commonest is kept.
        spelled = {_key(name): name for name in sorted(counts, key=lambda n: (counts[n], n))}
        return cls.named(
            (name.strip() for name in sorted(spelled.values(), key=_order)), problem_type
        )

    def describe(self) -> str:
        if self.problem_type == REGRESSION:
            return "a number"
        return f"{'any' if self.problem_type == MULTI else 'one'} of {listed(self.names)}"

    def targets(self, rows: Sequence[Any]) -> NDArray[np.float32]:
        """For rows with a `label` and a `place`: `[rows, some]` numbers, or classes and -1."""
        has_indicators = _indicator_width([row.label for row in rows]) == len(self.names)
        found = []
        for row in rows:
            try:
                found.append(self._target(row.label, has_indicators))
            except InputError as error:
                raise InputError(f"{row.place}: {error}") from None
        width = max(1, *map(len, found))
        return np.array([[*own, *[-1] * (width - len(own))] for own in found], np.float32)

    def _target(self, label: Any, has_indicators: bool) -> list[float]:
        given = label if isinstance(label, tuple) else (label,)
        if self.problem_type == MULTI and has_indicators:
            return [number for number, value in enumerate(label) if _key(value)]
        if self.problem_type == MULTI:
            is_name = isinstance(label, str) and _key(label) in self._numbers
            return [*map(self._number, given if is_name else _parts(label))]
        if self.problem_type == SINGLE and len(given) == 1:
            return [self._number(given[0])]
        numbers = [key for key in map(_key, given) if isinstance(key, float)]
        if self.problem_type == REGRESSION and len(numbers) == len(given) == len(self.names):
            return numbers
        raise InputError(
            f"the label is {label!r}, and this model gives {self.describe()}. Fix the row, or "
            "make the model with other class_names or another problem_type."
        )

    def _number(self, label: str) -> int:
        if label in self.names:
            return self.names.index(label)
        if (key := _key(label)) in self._numbers:
            return self._numbers[key]
        # Where the names are numbers themselves, any other number is a mistake.
        is_index = key in range(len(self.names))
        if is_index and not any(isinstance(name, float) for name in self._numbers):
            return int(key)
        raise InputError(
            f"the label {label!r} is not {self.describe().replace('any', 'one', 1)}."
            f"{suggest(label, self.names)} Fix the row, or give the model that class too."
        )

    @functools.cached_property
    def _numbers(self) -> dict[str | float, int]:
        return {_key(name): number for number, name in enumerate(self.names)}


def _key(label: str) -> str | float:
    """Letter case, outer spaces and the spelling of a number make no other class."""
    plain = unicodedata.normalize("NFKC", label).strip().casefold()
    try:
        return number if math.isfinite(number := float(plain)) else plain
    except ValueError:
        return plain


def _require_no_stray(keys: set[str | float]) -> None:
    """One `n/a`, or decimal commas, would make each number a class of its own."""
    words = sorted(key for key in keys if isinstance(key, str))
    if words and 2 * sum(not _WITH_COMMA.fullmatch(word) for word in words) < len(keys):
        raise InputError(
            f"The labels look like numbers, but {words[0]!r} is not one. Correct or remove such "
            "rows, and write fractions with a point. If the labels are classes, give "
            f"--problem-type {SINGLE}, or for several in a row, {MULTI}."
        )


def _require_no_lone_part(labels: Sequence[str], keys: set[str | float]) -> None:
    for label in labels:
        if len(own := _parts(label)) > 1 and {*map(_key, own)} & keys:
            raise InputError(
                f"The label {label!r} may be one class or several, as a part of it is a label "
                f"too. Give --problem-type {MULTI} or {SINGLE}."
            )


def _order(name: str) -> tuple[float, bool, str | float]:
    """A `ClassLabel` keeps its number."""
    return getattr(name, "number", -1), isinstance(key := _key(name), str), key


def _parts(label: Any) -> list[str]:
    parts = label if isinstance(label, tuple) else _BETWEEN_LABELS.split(label)
    return [part for part in parts if part.strip()]


def _indicator_width(labels: Sequence[Any]) -> int:
    """The number of classes, if each label has a 0 or a 1 for every one."""
    width, numbers = _vectors(labels)
    return width if width > 1 and numbers <= {0, 1} else 0


def _vectors(labels: Sequence[Any]) -> tuple[int, set[float]]:
    """Their length and their values, if all labels are lists of as many numbers."""
    widths = {len(label) if isinstance(label, tuple) else 0 for label in labels}
    values = {_key(value) for label in labels if isinstance(label, tuple) for value in label}
    numbers = {value for value in values if isinstance(value, float)}
    return widths.pop() if len(widths) == 1 and numbers == values else 0, numbers

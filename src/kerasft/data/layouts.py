"""Recognises which columns hold the examples."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kerasft.errors import InputError, suggest

# Examples to imitate, a chosen and a rejected reply, or one that is good or bad.
Kind = Literal["demos", "pairs", "labels"]

_MESSAGES = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input", "inputs")
_COMPLETIONS = ("completion", "response", "answer", "output", "solution", "target", "targets")
# The columns that each layout needs, by their other spellings.
_NEEDED: tuple[dict[str, Sequence[str]], ...] = (
    {"messages": _MESSAGES},
    {"prompt": _PROMPTS, "completion": _COMPLETIONS},
    {"text": ("text",)},
    {"input_ids": ("input_ids", "token_ids")},
)
# Where a row has these, they come before the others.
_PREFERENCES: tuple[dict[str, Sequence[str]], ...] = (
    {
        "chosen": ("chosen", "preferred_output", "chosen_response"),
        "rejected": ("rejected", "non_preferred_output", "rejected_response"),
    },
    {"prompt": _PROMPTS, "completion": _COMPLETIONS, "label": ("label", "kto_tag")},
    {"messages": _MESSAGES, "label": ("label", "kto_tag")},
)
_VERDICTS = ("chosen", "rejected", "label")
_FOR_CHATS: dict[str, Sequence[str]] = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "documents": ("documents",),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
# The columns that it takes if they are there, by the first that it needs.
_OPTIONAL: dict[str, dict[str, Sequence[str]]] = {
    "messages": _FOR_CHATS,
    "prompt": _FOR_CHATS
    | {
        "input": ("input", "context"),
        "history": ("history",),
        "reasoning": ("reasoning_content", "thinking"),
    },
    "chosen": {"prompt": (*_PROMPTS, *_MESSAGES), "input": ("input",), "history": ("history",)}
    | _FOR_CHATS,
    "text": {},
    "input_ids": {
        "labels": ("labels",),
        "mask": ("completion_mask", "assistant_masks", "loss_mask", "trained"),
        "attention_mask": ("attention_mask",),
    },
}
_EXPECTED = "messages, or prompt and completion, or chosen and rejected, or text, or input_ids"


@dataclass(frozen=True)
class Layout:
    name: str
    # Each from a name in the layout, such as "prompt", to the column that holds it.
    needed: Mapping[str, str]
    optional: Mapping[str, str]

    @property
    def kind(self) -> Kind:
        return (
            "pairs" if "chosen" in self.needed else "labels" if "label" in self.needed else "demos"
        )

    @property
    def is_alpaca(self) -> bool:
        has_instruction = _simple(self.needed.get("prompt")) == "instruction"
        return self.name == "Alpaca" or (has_instruction and self.kind != "demos")

    @property
    def flag(self) -> str:
        return ",".join(f"{name}={column}" for name, column in self.needed.items())


def check_columns(columns: Mapping[str, str]) -> None:
    if not isinstance(columns, Mapping):
        raise InputError(
            f'columns must be a dict, as in {{"text": "body"}}. Received: {columns!r}.'
        )
    if not any(columns.keys() <= {*n, *_OPTIONAL[next(iter(n))]} for n in _named(columns)):
        raise InputError(
            f"columns must name {_EXPECTED}, as in prompt=question,completion=answer. "
            f"Received: {', '.join(columns)}. Our name goes before the =, and the file's after it."
        )
    if len(set(columns.values())) < len(columns):
        raise InputError(f"Each name needs a column of its own. Received: {dict(columns)}.")


def _named(columns: Mapping[str, str]) -> list[dict[str, Sequence[str]]]:
    if columns.keys() & _PREFERENCES[0].keys():
        return [_PREFERENCES[0]]
    if "label" in columns:
        return [_PREFERENCES[2 if "messages" in columns else 1]]
    return [needed for needed in _NEEDED if needed.keys() & columns.keys()]


def candidates(row: Mapping[Any, Any], columns: Mapping[str, str] | None) -> list[Layout]:
    """The layouts that a row could have: that of `columns` if it has those, else any."""
    if columns:
        needed = {name: (name,) for name in _named(columns)[0]}
        wanted = needed | {name: (column,) for name, column in columns.items()}
        found = {name: _matching(row, spellings) for name, spellings in wanted.items()}
        if not all(found.values()):
            return []
        chosen = {name: matches[0] for name, matches in found.items()}
        return [_layout(row, {name: chosen.pop(name) for name in needed}, chosen, guess=False)]
    for kind in _PREFERENCES:
        if judged := [each for each in _guessed(row, [kind]) if _is_judged(row, each)]:
            return judged
    return _guessed(row, _NEEDED)


def lacks_verdict(row: Mapping[Any, Any]) -> bool:
    """Whether it has the columns of a preference, with a label or a side left blank."""
    fitting = (each.needed for kind in _PREFERENCES for each in _guessed(row, [kind]))
    columns = (each[name] for each in fitting for name in each.keys() & _VERDICTS)
    return any(row[column] is None or row[column] == "" for column in columns)


def _is_judged(row: Mapping[Any, Any], layout: Layout) -> bool:
    """A label that is a number or a word is more often a class than a verdict."""
    if label := layout.needed.get("label"):
        return str(row[label]).strip().lower() in ("true", "false")
    sides = (row[layout.needed[side]] for side in ("chosen", "rejected"))
    return all(side is not None and not isinstance(side, bool) for side in sides)


def _guessed(row: Mapping[Any, Any], kinds: Sequence[dict[str, Sequence[str]]]) -> list[Layout]:
    fitting = []
    for spellings in kinds:
        choices: list[dict[str, str]] = [{}]
        for name, names in spellings.items():
            matches = _matching(row, names)
            if name == "prompt" and len(matches) > 1:  # Beside another, `input` is Alpaca's.
                matches = [column for column in matches if _simple(column) != "input"]
            choices = [each | {name: column} for each in choices for column in matches]
        fitting += [_layout(row, each, {}, guess=True) for each in choices]
    filled = [f for f in fitting if all(row[c] is not None for c in f.needed.values())] or fitting
    # Data sets often keep a chat's first prompt and reply in columns beside it.
    usual = [f for f in filled if all(name == _simple(c) for name, c in f.needed.items())]
    is_settled = len(usual) == 1 and usual[0].needed.keys() & {"messages", "prompt"}
    if [each.name for each in filled] == ["Alpaca", "text"]:  # That text is the others, formatted.
        return filled[:1]
    return usual if is_settled else filled


def _layout(
    row: Mapping[Any, Any], needed: dict[str, str], given: Mapping[str, str], guess: bool
) -> Layout:
    first, optional = next(iter(needed)), dict[str, str]()
    taken = {*needed.values(), *given.values()}
    for name, spellings in _OPTIONAL[first].items():
        matches = [c for c in _matching(row, spellings) if c not in taken]
        if name == "prompt":  # Several may be there, and the likeliest is listed first.
            matches.sort(key=lambda column: spellings.index(_simple(column)))
        column = next(iter(matches), spellings[0])
        # A prompt that is called one, or is chosen by hand, is whole without an input.
        prompt = (needed | optional).get("prompt", "prompt")
        is_whole = name in ("input", "history") and (not guess or _simple(prompt) == "prompt")
        if column not in taken and not is_whole:
            optional[name] = column
            taken.add(column)
    optional |= given
    if first == "chosen" and row.get(optional.get("prompt")) is not None:
        needed = needed | {"prompt": optional.pop("prompt")}
    name = "/".join(map(str, needed.values()))
    if first == "chosen" or "label" in needed:
        name = "preference pairs" if first == "chosen" else "labelled replies"
    elif first == "messages":
        name = "ShareGPT" if re.search(r"['\"]from['\"]:", repr(row[needed[first]])[:99]) else first
    elif first != "prompt":
        name = "text" if first == "text" else "token ids"
    elif guess and _simple(needed[first]) == "instruction":
        name = "Alpaca"
    return Layout(name, needed, optional)


def _matching(row: Iterable[Any], spellings: Sequence[str]) -> list[str]:
    """Case and spaces do not matter. A column that is spelled exactly comes first."""
    simple = set(map(_simple, spellings))
    found = (column for column in row if _simple(column) in simple)
    return sorted(found, key=lambda column: column not in spellings)


def _simple(column: object) -> str:
    return re.sub(r"[\s-]+", "_", str(column).strip().lower())


def ambiguous(place: str, row: Mapping[Any, Any], found: Sequence[Layout]) -> InputError:
    choices = " or ".join(f"--columns {layout.flag}" for layout in found)
    alpaca = next((layout for layout in found if layout.name == "Alpaca"), None)
    if alpaca and alpaca.optional.get("input") in row:
        choices = choices.replace(alpaca.flag, f"{alpaca.flag},input={alpaca.optional['input']}")
    return InputError(
        f"{place}: the columns ({listed(row)}) fit more than one layout.\nChoose with {choices}."
    )


def unrecognised(
    place: str, row: Mapping[Any, Any], columns: Mapping[str, str] | None
) -> InputError:
    if columns:
        wanted = ({name: name for name in _named(columns)[0]} | dict(columns)).values()
        missing = next(column for column in wanted if not _matching(row, [column]))
        return InputError(
            f'{place}: there is no column "{missing}". The columns are: {listed(row)}.'
            f"{suggest(missing, map(str, row))}"
        )
    lists = [column for column, value in row.items() if isinstance(value, list)]
    texts = [column for column, value in row.items() if isinstance(value, str)] or [*row]
    first, *rest = [
        column for column in texts if not re.fullmatch(r"id|column_1", _simple(column))
    ] or ["COLUMN"]
    guess = f"prompt={first},completion={rest[0]}" if rest else f"text={first}"
    if lists and row[lists[0]] and isinstance(row[lists[0]][0], Mapping):
        guess = f"messages={lists[0]}"
    return InputError(
        f"{place}: expected {_EXPECTED}. The columns are: {listed(row)}.\n"
        f"Say which is which, as in --columns {shlex.quote(guess)}."
    )


def listed(row: Iterable[Any]) -> str:
    names = [str(column)[:40] for column in row]
    return ", ".join(names[:30] + ["..."] * (len(names) > 30)) or "none"

"""Recognises which columns hold the examples."""

import functools
import itertools
import re
import shlex
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kerasft._internal.errors import InputError, suggest
from kerasft._internal.notices import inert
from kerasft.data.shapes import BLANK, CHATS, NESTED, Cell, Shape, cell_of

# Examples to imitate; a chosen and a rejected reply; one that is good or bad; prompts alone; or
# texts with their classes.
Kind = Literal["demos", "pairs", "labels", "prompts", "classes"]
# Those whose examples are two sequences.
COMPARED = ("pairs", "labels")

MESSAGES = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input", "inputs")
COMPLETIONS = ("completion", "response", "answer", "output", "solution", "target", "targets")
# The columns that each layout needs, by their other spellings.
Form = dict[str, Sequence[str]]
_NEEDED: tuple[Form, ...] = (
    {"messages": (*MESSAGES, "contents")},
    {"prompt": PROMPTS, "completion": COMPLETIONS},
    {"text": ("text",)},
    {"input_ids": ("input_ids", "token_ids")},
)
# Where a row has these, they come before the others.
_PREFERENCES: tuple[Form, ...] = (
    {
        "chosen": ("chosen", "preferred_output", "chosen_response"),
        "rejected": ("rejected", "non_preferred_output", "rejected_response"),
    },
    {"prompt": PROMPTS, "completion": COMPLETIONS, "label": ("label", "kto_tag")},
    {"messages": MESSAGES, "label": ("label", "kto_tag")},
)
# Of two that fit as many rows of a file, the earlier is taken.
FORMS = (*_PREFERENCES, *_NEEDED)
_FOR_CHATS: dict[str, Sequence[str]] = {
    "system": ("system", "system_prompt", "systemInstruction", "system_instruction"),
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
    "chosen": {"prompt": (*PROMPTS, *MESSAGES), "input": ("input",), "history": ("history",)}
    | _FOR_CHATS,
    "text": {},
    "input_ids": {
        "labels": ("labels",),
        "mask": ("completion_mask", "assistant_masks", "loss_mask", "trained"),
        "attention_mask": ("attention_mask",),
    },
}
_SIDES = {"prompt", "completion", "chosen", "rejected"}
_EXPECTED = "messages, or prompt and completion, or chosen and rejected, or text, or input_ids"


@dataclass(frozen=True)
class Layout:
    name: str
    # Each from a name in the layout, such as "prompt", to the column that holds it.
    needed: Mapping[str, str]
    optional: Mapping[str, str]
    # Its place in `FORMS`.
    form: int
    is_guessed: bool

    @functools.cached_property
    def columns(self) -> dict[str, str]:
        return {**self.optional, **self.needed}

    @property
    def kind(self) -> Kind:
        return (
            "pairs" if "chosen" in self.needed else "labels" if "label" in self.needed else "demos"
        )

    @property
    def is_alpaca(self) -> bool:
        has_instruction = simple(self.needed.get("prompt")) == "instruction"
        return self.name == "Alpaca" or (has_instruction and self.kind != "demos")

    def is_chat(self, shape: Shape) -> bool:
        """Whether a row of this shape is a chat, or stands for one."""
        cells = {name: shape.get(column, Cell.MISSING) for name, column in self.columns.items()}
        if cells.keys() & {"text", "input_ids"}:
            return False
        if self.is_alpaca or cells.keys() & {"messages", "system", "tools"}:
            return True
        sides = [cells[name] for name in cells.keys() & _SIDES]
        # As `completions.pair_of` has it, a prompt and its completion spell out a chat together.
        is_spelled = (any if self.kind == "pairs" else all)(cell in CHATS for cell in sides)
        more = (cells[name] not in BLANK for name in cells.keys() - _SIDES - {"input", "label"})
        return is_spelled or any(cell in NESTED for cell in sides) or any(more)

    @property
    def flag(self) -> str:
        return ",".join(f"{name}={column}" for name, column in self.needed.items())


def check_columns(columns: Mapping[str, str]) -> None:
    if not isinstance(columns, Mapping):
        raise InputError(
            f'columns must be a dict, as in {{"text": "body"}}. Received: {columns!r}.'
        )
    if not names_a_layout(columns):
        raise InputError(
            f"columns must name {_EXPECTED}, as in prompt=question,completion=answer. "
            f"Received: {', '.join(columns)}. Our name goes before the =, and the file's after it."
        )
    if len(set(columns.values())) < len(columns):
        raise InputError(f"Each name needs a column of its own. Received: {dict(columns)}.")


def names_a_layout(columns: Mapping[str, str]) -> bool:
    return any(columns.keys() <= {*n, *_OPTIONAL[next(iter(n))]} for n in _named(columns))


def _named(columns: Mapping[str, str]) -> list[Form]:
    if columns.keys() & _PREFERENCES[0].keys():
        return [_PREFERENCES[0]]
    if "label" in columns:
        return [_PREFERENCES[2 if "messages" in columns else 1]]
    return [needed for needed in _NEEDED if needed.keys() & columns.keys()]


def known_columns(columns: Mapping[str, str] | None) -> set[str]:
    """Every name that a layout may use, in its `simple` spelling."""
    names = (name for form in (*FORMS, *_OPTIONAL.values()) for name in form.values())
    return set(map(simple, itertools.chain(*names, (columns or {}).values())))


def candidates(shape: Shape, columns: Mapping[str, str] | None) -> list[Layout]:
    """The layouts that a row could have by itself: that of `columns`, or without them any."""
    if columns:
        return [layout] if (layout := given(shape, columns)) else []
    for form in _PREFERENCES:
        if judged := [each for each in guessed(shape, [form]) if _is_judged(shape, each)]:
            return judged
    return guessed(shape, _NEEDED)


def given(shape: Shape, columns: Mapping[str, str]) -> Layout | None:
    """The layout that `columns` names, if the row has those that it needs."""
    form = _named(columns)[0]
    wanted = {name: name for name in form} | dict(columns)
    found = {name: match[0] for name in wanted if (match := _matching(shape, [wanted[name]]))}
    if not found.keys() >= form.keys():
        return None
    needed = {name: found.pop(name) for name in form}
    absent = {name: wanted[name] for name in wanted.keys() - form.keys() - found.keys()}
    return _layout(shape, form, needed, found | absent, guess=False)


def _is_judged(shape: Shape, layout: Layout) -> bool:
    """A label that is a number or a word is more often a class than a verdict."""
    if label := layout.needed.get("label"):
        return shape[label] in (Cell.BOOLEAN, Cell.VERDICT)
    sides = (shape[layout.needed[side]] for side in ("chosen", "rejected"))
    return all(side not in (Cell.MISSING, Cell.BOOLEAN) for side in sides)


def guessed(shape: Shape, forms: Sequence[Form]) -> list[Layout]:
    fitting = []
    for form in forms:
        choices: list[dict[str, str]] = [{}]
        for name, names in form.items():
            matches = _matching(shape, names)
            if name == "prompt" and len(matches) > 1:  # Beside another, `input` is Alpaca's.
                matches = [column for column in matches if simple(column) != "input"]
            # Gemini keeps a chat there, and many a corpus a plain text.
            matches = [c for c in matches if simple(c) != "contents" or shape[c] in CHATS]
            choices = [each | {name: column} for each in choices for column in matches]
        fitting += [_layout(shape, form, each, {}, guess=True) for each in choices]
    filled = [f for f in fitting if Cell.MISSING not in map(shape.get, f.needed.values())]
    if not filled:  # Any of them shows what the row lacks.
        return fitting[:1]
    # Data sets often keep a chat's first prompt and reply in columns beside it.
    usual = [f for f in filled if all(name == simple(c) for name, c in f.needed.items())]
    is_settled = len(usual) == 1 and usual[0].needed.keys() & {"messages", "prompt"}
    if [each.name for each in filled] == ["Alpaca", "text"]:  # That text is the others, formatted.
        return filled[:1]
    return usual if is_settled else filled


def _layout(
    shape: Shape, form: Form, needed: dict[str, str], chosen: Mapping[str, str], guess: bool
) -> Layout:
    first, optional = next(iter(needed)), dict(chosen)
    for name, spellings in _OPTIONAL[first].items():
        taken = {*needed.values(), *optional.values()}
        matches = [column for column in _matching(shape, spellings) if column not in taken]
        # Several may be there. The likeliest is listed first, and a blank one hides no other.
        rank = list(map(simple, spellings)).index
        matches.sort(key=lambda c: (name != "prompt" and shape[c] in BLANK, rank(simple(c))))
        # A prompt that is called one, or is chosen by hand, is whole without an input.
        prompt = (needed | optional).get("prompt", "prompt")
        is_whole = name in ("input", "history") and (not guess or simple(prompt) == "prompt")
        if matches and not is_whole:
            optional.setdefault(name, matches[0])
    if first == "chosen" and "prompt" in optional:
        if shape.get(optional["prompt"]) is None:
            del optional["prompt"]
        elif shape[optional["prompt"]] is not Cell.MISSING:
            needed = needed | {"prompt": optional.pop("prompt")}
    name = "/".join(map(str, needed.values()))
    if first == "chosen" or "label" in needed:
        name = "preference pairs" if first == "chosen" else "labelled replies"
    elif first == "messages":
        name = "ShareGPT" if shape[needed[first]] is Cell.SHAREGPT else first
    elif first != "prompt":
        name = "text" if first == "text" else "token ids"
    elif guess and simple(needed[first]) == "instruction":
        name = "Alpaca"
    return Layout(name, needed, optional, FORMS.index(form), guess)


def beside_prompt(row: Mapping[Any, Any], column: str) -> dict[str, tuple[Any, str]]:
    """The values that go into a chat with that column's, such as a system prompt, by our names."""
    spellings = _OPTIONAL["prompt"] if simple(column) == "instruction" else _FOR_CHATS
    others = [each for each in row if each != column and cell_of(row[each]) not in BLANK]
    found = {name: _matching(others, spellings[name]) for name in spellings}
    return {name: (row[columns[0]], columns[0]) for name, columns in found.items() if columns}


def _matching(row: Iterable[Any], spellings: Sequence[str]) -> list[str]:
    """Case and spaces do not matter. A column that is spelled exactly comes first."""
    wanted = set(map(simple, spellings))
    found = (column for column in row if simple(column) in wanted)
    return sorted(found, key=lambda column: column not in spellings)


@functools.lru_cache(4096, typed=True)
def simple(column: Hashable) -> str:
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
    place: str, row: Mapping[Any, Any], columns: Mapping[str, str] | None, has_header: bool
) -> InputError:
    if columns:
        wanted = ({name: name for name in _named(columns)[0]} | dict(columns)).values()
        missing = str(next(column for column in wanted if not _matching(row, [column])))
        hint = suggest(missing, map(str, row))
        if has_header and missing.isdigit():
            hint = " To number the columns of a table that has no header, pass --no-header."
        return InputError(
            f'{place}: there is no column "{missing}". The columns are: {listed(row)}.{hint}'
        )
    lists = [column for column, value in row.items() if isinstance(value, list)]
    texts = [column for column, value in row.items() if isinstance(value, str)] or [*row]
    texts = [column for column in texts if not re.fullmatch(r"id|column_1", simple(column))]
    guess = dict(zip(("prompt", "completion") if texts[1:] else ("text",), texts, strict=False))
    if lists and row[lists[0]] and isinstance(row[lists[0]][0], Mapping):
        guess = {"messages": lists[0]}
    guess = guess or {"text": "COLUMN"}
    fix = f"Say which is which, as in {_flag(guess)}."
    if has_header:
        numbers = {column: number for number, column in enumerate(row, 1)}
        numbered = _flag({name: numbers.get(column, 1) for name, column in guess.items()})
        fix = f"If those are a row of data, pass --no-header {numbered}. If they are a header, "
        # Named by its own text, a first row of data would be lost.
        if not all(re.fullmatch(r"[^\W\d][\w-]{0,30}", column) for column in guess.values()):
            guess = dict.fromkeys(guess, "NAME")
        fix += f"say which is which, as in {_flag(guess)}."
    return InputError(f"{place}: expected {_EXPECTED}. The columns are: {listed(row)}.\n{fix}")


def _flag(columns: Mapping[str, object]) -> str:
    pairs = ",".join(f"{name}={column}" for name, column in columns.items())
    return f"--columns {shlex.quote(pairs)}"


def listed(row: Iterable[Any]) -> str:
    names = [inert(str(column)[:40]) for column in row]
    return ", ".join(names[:30] + ["..."] * (len(names) > 30)) or "none"

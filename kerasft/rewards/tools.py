"""Python functions as tools: their schemas for the prompt, and the running of a model's calls."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import pydantic

from kerasft._internal.errors import InputError, brief
from kerasft.data.chats.messages import Call
from kerasft.rewards import functions

_SECTION = re.compile(r"^(Args|Returns|Raises):\s*$", re.MULTILINE)


class Tools:
    """Takes functions, or `FILE.py:FUNCTION`. A model can call these, and nothing else."""

    def __init__(self, given: Sequence[Any]) -> None:
        found = [
            _resolved(each) for each in (given if isinstance(given, list | tuple) else [given])
        ]
        self.functions = {functions.name_of(function): function for function in found}
        if len(self.functions) < len(found):
            raise InputError("Two tools have one name, so a call could mean either. Rename one.")
        self.schemas = [_schema(*pair) for pair in self.functions.items()]

    def __len__(self) -> int:
        return len(self.functions)

    def run(self, call: Call) -> tuple[str, bool]:
        """What the model is told, and whether it is of a failure. As in TRL, it may try again."""
        try:
            if call.name not in self.functions:
                raise ValueError(f"Tool {call.name} not found.")
            return str(functions.result_of(self.functions[call.name](**call.arguments))), False
        except Exception as error:
            return str({"error": str(error)}), True


def _resolved(given: Any) -> Callable[..., Any]:
    if isinstance(given, str) and (place := functions.place_of(given)):
        return functions.load(*place)
    if not callable(given):
        raise InputError(f"A tool is a function, or FILE.py:FUNCTION. Received: {given!r}.")
    function: Callable[..., Any] = given
    return function


def _schema(name: str, function: Any) -> dict[str, Any]:
    """From its type hints and its Google-style docstring, as transformers makes it."""
    about, *sections = _SECTION.split(inspect.getdoc(function) or "")
    parameters = inspect.signature(function).parameters.values()
    if not about.strip() or any(each.annotation is each.empty for each in parameters):
        raise InputError(
            f"The model learns what the tool {name} does from its docstring, and from a type hint "
            "on each argument. Add what is missing."
        )
    try:
        found = pydantic.TypeAdapter(function).json_schema()
    except pydantic.PydanticUserError as error:
        raise InputError(f"The tool {name} must take JSON's types: {brief(error)}") from None
    arguments = dict(zip(sections[::2], sections[1::2], strict=True)).get("Args", "")
    _, *said = re.split(r"(?m)^\s{1,4}(\w+)(?: \(.*?\))?:", arguments)
    notes = {key: " ".join(text.split()) for key, text in zip(said[::2], said[1::2], strict=True)}
    properties = {
        key: {k: v for k, v in schema.items() if k not in ("title", "default")}
        | {"description": notes.get(key, key)}
        for key, schema in found["properties"].items()
    }
    more: dict[str, Any] = {key: found[key] for key in ("required", "$defs") if key in found}
    takes = {"type": "object", "properties": properties, **more}
    return {
        "type": "function",
        "function": {"name": name, "description": about.strip(), "parameters": takes},
    }

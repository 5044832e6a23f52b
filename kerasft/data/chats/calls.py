"""Reads the tool calls in a model's reply, and writes their results after it.

The form of a call is found by rendering made-up ones, so any template that shows calls may serve.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kerasft._internal.errors import InputError
from kerasft.data.chats.edges import shared_length
from kerasft.data.chats.messages import Call, Chat, Message
from kerasft.data.chats.template import ANSWERED, ASKED, OTHER_TEMPLATE, REPLY, TOOLS
from kerasft.data.encoding import encode_prompt
from kerasft.data.tokenizer import Tokenizer

_NAME, _KEY, _NEXT_KEY = (f"k86409272{number}53" for number in range(3))
_VALUE, _NEXT_VALUE = (f"86409273{number}53" for number in range(2))
_WORD = r"([\w.-]+)"


class CallForm:
    """`tools` are the schemas, which tell a number from a string where a call does not."""

    def __init__(self, tokenizer: Tokenizer, tools: Sequence[Any], stop_ids: Sequence[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        self._template = template = tokenizer.chats(has_tools=True)[0]
        self._ends = [tokenizer.decode([token]) for token in stop_ids]
        self._types = {
            tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in tools
        }
        trials = [{_KEY: kind(_VALUE), _NEXT_KEY: kind(_NEXT_VALUE)} for kind in (str, int)]
        texts = [self._written(Call(_NAME, arguments, "call00000")) for arguments in trials]
        markers = "(.*?)".join(["", _NAME, _KEY, _VALUE, _NEXT_KEY, _NEXT_VALUE, "$"])
        forms = [re.match(markers, text, re.DOTALL) for text in texts]
        if all(forms) and template.shows_tools:
            self._learn(*(form.groups() for form in forms if form))
            if [call.name for call in self.read(texts[0])[1]] == [_NAME] and self.results(
                [Call(_NAME, {})], [""]
            ):
                return
        raise InputError(
            f"{template.name} does not show tools, their calls and their results in a form that "
            f"kerasft can follow. Use a model that was trained with tools. {OTHER_TEMPLATE}"
        )

    def _written(self, call: Call) -> str:
        """From where a call parts from a plain reply, to the end of its turn."""
        text = self._template.trial(ASKED, Message("assistant", "", calls=(call,)), tools=TOOLS)
        plain = self._template.trial(ASKED, ANSWERED, tools=TOOLS).partition(REPLY)[0]
        prompt = self._template.trial(ASKED, tools=TOOLS, prompting=True)
        start = max(shared_length(text, plain), shared_length(text, prompt))
        # The two may part in the middle of a marker.
        start = len(re.sub(r"<[^<>\s]*$", "", text[:start]))
        ends = (text.find(end, text.rfind(_NEXT_VALUE)) for end in self._ends if end)
        return text[start : min((end for end in ends if end >= 0), default=None)]

    def _learn(self, strings: Sequence[str], numbers: Sequence[str]) -> None:
        """Each has what comes before the name, each key and each value, and after the last."""
        opening, after_name, before_value = strings[:3]
        self._is_json = bool(re.fullmatch(r'"\s*:\s*"', before_value))
        after_name = after_name.rpartition("{")[0] if self._is_json else after_name
        # Without arguments, a call lacks what introduces the first of them.
        shared = shared_length(after_name, self._written(Call(_NAME, {})).partition(_NAME)[2])
        lead = re.sub(r"<[^<>\s]*$", "", after_name[:shared])
        self._opening = re.compile(_loosely(opening) + _WORD + _loosely(lead))
        # A string's delimiters come first, since a number's are a part of them.
        self._first_key = re.compile(_loosely(after_name[len(lead) :]) + _WORD)
        self._values = [
            re.compile(
                rf"{_loosely(form[2])}(.*?)(?:{_loosely(form[3])}{_WORD}(?={_loosely(numbers[2])})"
                rf"|{_loosely(form[5])})",
                re.DOTALL,
            )
            for form in (strings, numbers)
        ]

    def read(self, text: str) -> tuple[str, list[Call]]:
        """What the reply says before its calls, and those of them that are well formed."""
        calls, content, at = list[Call](), text, 0
        while opening := self._opening.search(text, at):
            read = self._json if self._is_json else self._pairs
            arguments, at = read(text, opening.end(), opening[1])
            if arguments is not None:
                content = content if calls else text[: opening.start()]
                calls.append(Call(opening[1], arguments, f"call{len(calls):05}"))
        return content, calls

    def _json(self, text: str, start: int, name: str) -> tuple[dict[str, Any] | None, int]:
        try:
            found, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            return None, start
        return found if isinstance(found, dict) else None, end

    def _pairs(self, text: str, start: int, name: str) -> tuple[dict[str, Any] | None, int]:
        arguments, first = {}, self._first_key.match(text, start)
        key, at = (first[1], first.end()) if first else (None, start)
        while key:
            found = next(filter(None, (form.match(text, at) for form in self._values)), None)
            if not found:
                return None, start
            arguments[key] = _typed(found[1], self._types.get(name, {}).get(key, {}))
            key, at = found[2], found.end()
        return arguments, at

    def results(self, calls: Sequence[Call], results: Sequence[str]) -> list[int]:
        """The tokens from the end of the turn that made those calls, to the next reply."""
        made_up = tuple(Call(call.name, {_KEY: _VALUE}, call.id or "call00000") for call in calls)
        turns = [ASKED, Message("assistant", "", calls=made_up)]
        for call, result in zip(made_up, results, strict=True):
            labels = ("name", call.name), ("tool_call_id", call.id)
            turns.append(Message("tool", result, labels=labels))
        ids = encode_prompt(self._tokenizer, Chat(tuple(turns), TOOLS))
        for end in (place + 1 for place, token in enumerate(ids) if token in self._stop_ids):
            if self._tokenizer.decode(ids[:end]).count(_VALUE) >= len(calls):
                return ids[end:]
        return []


def _loosely(literal: str) -> str:
    """A pattern for it, with any white space between its parts."""
    parts = re.findall(r"\w+|\S", literal)
    return r"\s*" + "".join(rf"{re.escape(part)}\s*" for part in parts)


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    if schema.get("type") == "string":
        return text
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text

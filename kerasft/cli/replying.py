"""What `generate` and `chat` share: their flags, how they load a model, and how they print."""

import json
import sys
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from kerasft._internal import defaults
from kerasft._internal.errors import InputError
from kerasft._internal.notices import inert
from kerasft.cli import parsing
from kerasft.cli.media import Media
from kerasft.cli.parsing import OWN, RUNNING
from kerasft.recipes.settings import flag
from kerasft.recipes.values import (
    Count,
    Files,
    JsonObject,
    NonNegative,
    Positive,
    Switch,
    Text,
    Texts,
    Whole,
    setting,
)

if TYPE_CHECKING:
    from kerasft.tasks.language_model import LanguageModel

_FOR_TEXT = ("max_new_tokens", "repetition_penalty", "stop_strings", "chat_template_kwargs")


@dataclass(frozen=True)
class Arguments(parsing.Arguments):
    takes = ("model", "chat_template", *RUNNING)
    max_new_tokens: int = setting(OWN, Count, "N", "the longest reply", defaults.MAX_NEW_TOKENS)
    temperature: float | None = setting(
        OWN, NonNegative, "F", "sample at this temperature (default: 0, or 1 with --output)"
    )
    top_k: int | None = setting(OWN, Count, "N", "sample among this many of the likeliest tokens")
    top_p: float | None = setting(
        OWN, Positive, "F", "sample among the likeliest tokens with this much probability"
    )
    min_p: float = setting(
        OWN, NonNegative, "F", "sample among tokens that are this likely, beside the likeliest", 0.0
    )
    repetition_penalty: float = setting(
        OWN, Positive, "F", "above 1, tokens that have come before are less likely", 1.0
    )
    stop_strings: list[str] | None = setting(
        OWN, Texts, "TEXT", "end a reply before any of these; put it after the prompts"
    )
    seed: int | None = setting(OWN, Whole, "N", "the same seed draws the same reply")
    chat_template_kwargs: dict[str, object] | None = setting(
        OWN,
        JsonObject,
        "JSON",
        """more values for the template, as in '{"enable_thinking": true}'""",
    )
    image: list[str] | None = setting(
        OWN, Files, "FILE", "a picture that goes before the prompt; give it again for more"
    )
    audio: str | None = setting(OWN, Text, "FILE", "for Unified-IO 2: a sound, likewise")
    output: str | None = setting(
        OWN, Text, "FILE", "for Unified-IO 2: reply with a picture in a .png, or sound in a .wav"
    )
    json: bool = setting(OWN, Switch, "", "print a JSON line for each prompt", False)


class Setup:
    """Checks the flags and opens the model's small files. Only `load_model` reads weights."""

    def __init__(self, arguments: Arguments) -> None:
        self._settings, self._arguments = arguments.settings(), arguments
        self.media = Media(arguments.image or (), arguments.audio, arguments.output)
        for name in _FOR_TEXT if self.media.output else ():
            if getattr(arguments, name) != getattr(Arguments, name):
                raise InputError(f"{flag(name)} is for text, and --output makes none. Drop one.")
        from kerasft.recipes import launch, preparation

        launch.start(self._settings)
        self.preset = preparation.open_preset(self._settings)
        if self.preset.classes:
            raise InputError(f"{self._settings.model} is a classifier. Use `kerasft predict`.")
        self.tokenizer = self.preset.require_tokenizer()
        self.has_senses = self.tokenizer.framing.has_senses
        model_type = self.preset.family.model_type
        self.media.require_model(model_type, self.tokenizer.sees_pictures, self.has_senses)
        from kerasft.generation.sampling import Sampling

        asked = ((each.name, getattr(arguments, each.name)) for each in fields(Sampling))
        self._asked: dict[str, Any] = {name: value for name, value in asked if value is not None}
        usual: dict[str, Any] = {"temperature": float(bool(self.media.output))}
        self.sampling = Sampling(**usual | self._asked)

    def check(self, text: str) -> None:
        """Finds what is wrong with the pictures or the sound, before any weight is read."""
        from kerasft.generation.prompts import read_prompts

        variables = self._arguments.chat_template_kwargs
        read_prompts(self.media.prompt(text), self.tokenizer, self.preset.spec, None, variables)

    def replies(self, model: "LanguageModel", texts: list[str]) -> list[str]:
        """To each alone. With --output, that is the file's path."""
        if self.media.output:
            asked = {name: value for name, value in self._asked.items() if name not in _FOR_TEXT}
            return [self.media.write(model, text, asked) for text in texts]
        given = self._arguments
        return model.generate(
            [*map(self.media.prompt, texts)],
            max_new_tokens=given.max_new_tokens,
            stop_strings=given.stop_strings or (),
            chat_template_kwargs=given.chat_template_kwargs,
            **vars(self.sampling),
        )

    def show(self, text: str, reply: str) -> None:
        print(as_json(text, reply) if self._arguments.json else printable(reply), flush=True)

    def load_model(self) -> "LanguageModel":
        from kerasft.recipes import preparation

        model: LanguageModel = preparation.load_model(self._settings, self.preset)
        return model


def require_utf8(subject: str, text: str) -> None:
    if text != text.encode(errors="replace").decode():
        raise InputError(f"{subject} is not UTF-8. Check the terminal's or the file's encoding.")


def printable(text: str) -> str:
    """A file or a pipe gets a model's text as it is, and a terminal gets no commands."""
    return inert(text) if sys.stdout.isatty() else text


def as_json(prompt: str, reply: str) -> str:
    return json.dumps({"prompt": prompt, "reply": reply})

"""Tokenizes an example's source and its target apart, as the two sides read them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kerasft._internal.errors import InputError
from kerasft.data.chats.messages import Chat
from kerasft.data.completions import Pair
from kerasft.data.control_tokens import require_no_stand_in
from kerasft.data.encoding import Encoder, Rendered
from kerasft.data.examples import Example
from kerasft.data.preferences import Preference
from kerasft.data.sources.base import BadRowError, Passage
from kerasft.data.store import Tokens
from kerasft.data.tokenizer import Tokenizer

_REFUSED = {Preference: "preferences", Passage: "plain text", Tokens: "token ids"}


class Seq2SeqEncoder(Encoder):
    def __init__(self, tokenizer: Tokenizer, most_tokens: int | None = None) -> None:
        tokenizer.framing.prompt("", tokenizer.chat_template)  # It refuses a template.
        super().__init__(tokenizer, most_tokens)

    def _render(self, example: Example) -> list[Rendered]:
        prompt: str | Chat
        if isinstance(example, Pair):
            prompt, target = example.prompt, example.completion
        elif isinstance(example, Chat):
            *asked, reply = example.messages
            if reply.role != "assistant" or not reply.trained or reply.calls or reply.reasoning:
                raise BadRowError(
                    "this chat does not end in a plain reply.\nAn encoder-decoder model has no "
                    "chat template, so it cannot learn tool calls or reasoning."
                )
            prompt, target = example._replace(messages=tuple(asked)), reply.content
        else:
            raise InputError(
                f"An encoder-decoder model does not train on {_REFUSED[type(example)]}. Give it "
                "prompts and completions, as in --columns prompt=question,completion=answer."
            )
        framing = self._tokenizer.framing
        source, target = (
            self._without_end(str(framing.prompt(prompt, None))),
            self._without_end(target),
        )
        # Neither side holds a control token here, so there is none to rename.
        if is_renamed := self._controls.are_in(text := source + target):
            require_no_stand_in(text)
        leading = framing.leading_ids(prompt, self._tokenizer.backend.token_to_id)
        self.pictures += prompt.pictures if isinstance(prompt, Chat) else []
        spans = [(len(source), len(text))]
        return [Rendered(text, spans, is_renamed=is_renamed, leading_ids=leading)]

    def encode(self, examples: Sequence[Rendered]) -> list[Any]:
        cuts = ((example.text, example.spans[0][0]) for example in examples)
        sides = zip(*((text[:at], text[at:]) for text, at in cuts), strict=True)
        return list(zip(*(self._encode(examples, side) for side in sides), strict=True))

    def mark(self, example: Rendered, encoding: Any) -> Tokens:
        """With an empty source, there is nothing to learn a reply from."""
        source, target = (self._tokenizer.with_ends(side.ids) for side in encoding)
        source = [*example.leading_ids, *source]
        trained = (np.arange(len(source + target)) >= len(source)) & (len(source) > 1)
        return Tokens(np.array(source + target, np.int32), trained, len(source) - 1)

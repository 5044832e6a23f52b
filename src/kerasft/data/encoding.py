"""Decides which tokens an example has, and which of them are trained.

The whole text is tokenized once. A token is trained if any of its characters is in a reply, so
one that spans the end of the prompt and the start of the reply is trained.
"""

import bisect
import io
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from kerasft.data.chats.messages import Chat, Message
from kerasft.data.chats.replies import Rendering, Span
from kerasft.data.completions import Pair
from kerasft.data.examples import Example
from kerasft.data.preferences import Preference
from kerasft.data.sides.sources import require_no_template, source_of
from kerasft.data.sources.parts import Passage
from kerasft.data.sources.text_rows import LONGEST_PASSAGE, passages
from kerasft.data.store import Tokens
from kerasft.data.tokenizer import Tokenizer


class Rendered(NamedTuple):
    text: str
    # The characters to train on, end tokens included.
    spans: Sequence[Span] = ()
    # A template writes its own start token, and a passage that goes on from another has none.
    needs_start: bool = False
    continues: bool = False
    # Whether it may be split anywhere, as a text may and a chat may not.
    is_text: bool = False
    is_chat: bool = False
    notes: Collection[str] = ()
    # In place of the text, for a row that came as ids.
    tokens: Tokens | None = None
    # Whether it is the rejected side of the one before; or its label, if it is good or bad.
    is_rejected: bool = False
    label: int = 0


class Encoder:
    """`render` is Python's work, and `encode` the tokenizer's, which may go on beside it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._added_ids = tokenizer, tokenizer.added_ids()
        self._end_of_text = tokenizer.end_of_text()
        self._chats = tokenizer.chats() if tokenizer.chat_template else None
        end_of_turn = self._chats and self._chats[1].end_of_turn
        self._ends = tuple(end for end in (end_of_turn, self._end_of_text) if end)
        self._last_id = 0

    def render(self, example: Example) -> list[Rendered]:
        if isinstance(example, Preference):
            sides = (self.render(side)[0]._replace(label=example.label) for side in example.sides)
            return [side._replace(is_rejected=bool(index)) for index, side in enumerate(sides)]
        if isinstance(example, Tokens):
            return [Rendered("", is_text=bool(example.trained[1:].all()), tokens=example)]
        if isinstance(example, Chat):
            return [self._render_chat(example)]
        if isinstance(example, Pair):
            return [self._render_pair(example)]
        if len(example.text) > 2 * LONGEST_PASSAGE:
            return [*map(self._render_text, passages(io.StringIO(example.text, newline="")))]
        return [self._render_text(example)]

    def _render_text(self, passage: Passage) -> Rendered:
        text, is_first, is_last = passage
        text = self._without_end(text) if is_last else text
        if is_first and is_last and not text.strip():
            return Rendered(text, needs_start=True, is_text=True)
        text += self._end_of_text * is_last
        return Rendered(text, [(0, len(text))], is_first, not is_first, is_text=True)

    def _render_pair(self, pair: Pair) -> Rendered:
        if self._chats and not pair.is_plain:
            reply = Message("assistant", pair.completion, trained=True)
            return self._render_chat(Chat((Message("user", pair.prompt), reply)))
        prompt = pair.prompt + pair.separator
        text = prompt + self._without_end(pair.completion)
        if not text.strip():
            return Rendered(text, needs_start=True)
        text += self._end_of_text
        return Rendered(text, [(len(prompt), len(text))], needs_start=True)

    def _render_chat(self, chat: Chat) -> Rendered:
        if any(turn.content.rstrip().endswith(self._ends) for turn in chat.messages):
            messages = (
                turn._replace(content=self._without_end(turn.content)) if turn.trained else turn
                for turn in chat.messages
            )
            chat = chat._replace(messages=tuple(messages))
        found = Rendering(chat, *self._chats or self._tokenizer.chats())
        text, spans = found.text, found.spans
        if found.is_open:
            text = text[: spans[-1][1]] + self._end_of_text
            spans[-1] = spans[-1][0], len(text)
        return Rendered(text, spans, is_chat=True, notes=found.notes)

    def _without_end(self, text: str) -> str:
        """Removes end tokens that the data brought, so that the example gets exactly one."""
        while end := next(filter(text.rstrip().endswith, self._ends), None):
            text = text.rstrip().removesuffix(end)
        return text

    def encode(self, examples: Sequence[Rendered]) -> list[Any]:
        return self._tokenizer.encode_many([example.text for example in examples])

    def mark(self, example: Rendered, encoding: Any) -> Tokens:
        """Takes examples in their order: a passage begins with the last token of the one before."""
        if example.tokens is not None:
            return example.tokens
        own = ids = encoding.ids
        if example.needs_start:
            ids = self._tokenizer.with_start(own)
        elif example.continues:
            ids = [self._last_id, *own]
        trained, shift = np.zeros(len(ids), bool), len(ids) - len(own)
        covered, indices = encoding.token_to_chars, range(len(own))
        for start, stop in example.spans:
            first = bisect.bisect_right(indices, start, key=lambda index: covered(index)[1])
            end = bisect.bisect_left(indices, stop, first, key=lambda index: covered(index)[0])
            # A role marker that swallows the reply's leading space is still the prompt's.
            if first + 1 < end and own[first] in self._added_ids and covered(first)[0] < start:
                first += 1
            trained[shift + first : shift + end] = True
        trained[:1], self._last_id = False, ids[-1] if ids else 0
        return Tokens(np.array(ids, np.int32), trained, label=example.label)


def encode_prompt(tokenizer: Tokenizer, prompt: str | Chat) -> list[int]:
    """The ids that ask for a reply."""
    if tokenizer.has_two_sides:
        require_no_template(tokenizer)
        prompt = source_of(prompt)
    if isinstance(prompt, str):
        if not tokenizer.chat_template:
            return tokenizer.encode(prompt)
        prompt = Chat((Message("user", prompt),))
    template, _ = tokenizer.chats()
    text = template.render(template.fitted(prompt), prompting=True)
    return list(tokenizer.encode_many([text])[0].ids)

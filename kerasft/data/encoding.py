"""Decides which tokens an example has, and which of them are trained.

The whole text is tokenized once. A token is trained if any of its characters is in a reply, so
one that spans the end of the prompt and the start of the reply is trained.
"""

import bisect
import io
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from kerasft.data import control_tokens, unknowns
from kerasft.data.chats.messages import Chat, Message
from kerasft.data.chats.prompted import Prompted
from kerasft.data.chats.replies import Span
from kerasft.data.chats.template import OTHER_TEMPLATE, Template
from kerasft.data.completions import Pair
from kerasft.data.examples import Example
from kerasft.data.pictures.picture import Picture
from kerasft.data.pictures.writing import Shown
from kerasft.data.preferences import Preference
from kerasft.data.sources.base import BadRowError, Passage
from kerasft.data.sources.text_rows import LONGEST_PASSAGE, passages
from kerasft.data.store import Tokens
from kerasft.data.tokenizer import Tokenizer

# More than most tokens have, so that a start of so many for each token is usually enough.
_CHARACTERS_PER_TOKEN = 8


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
    # Whether its control tokens have their other names, since the user's text spells some.
    is_renamed: bool = False
    # Whether it comes from the same chat as the one before.
    follows: bool = False
    shown: Shown | None = None
    # Those that an encoder reads before the text.
    leading_ids: Sequence[int] = ()


class Encoder:
    """`render` is Python's work, and `encode` the tokenizer's, which may go on beside it.

    Of an example that cannot be split, only a start of over `most_tokens` is tokenized.

    Attributes:
        clipped: How many examples that was done to.
        pictures: All that the examples have, whose ids mean nothing without them.
    """

    def __init__(self, tokenizer: Tokenizer, most_tokens: int | None = None) -> None:
        self._tokenizer, self._added_ids = tokenizer, tokenizer.added_ids()
        self._end_of_text, self._controls = tokenizer.end_of_text(), tokenizer.controls()
        self._chats = tokenizer.all_chats()
        ends = *(edges.end_of_turn for _, edges in self._chats), self._end_of_text
        self._ends = tuple(end for end in ends if end)
        self._unknowns = unknowns.Unknowns(tokenizer) if tokenizer.lacks_characters else None
        self._most_tokens, self.clipped, self._last_id = most_tokens, 0, 0
        self.pictures = list[Picture]()

    def render(self, example: Example) -> list[Rendered]:
        rendered = self._render(example)
        for each in rendered if self._unknowns else ():
            for start, stop in () if each.is_text else each.spans:
                assert self._unknowns
                self._unknowns.require_none(each.text[start:stop], self._backend(each.is_renamed))
        return rendered

    def _render(self, example: Example) -> list[Rendered]:
        if isinstance(example, Preference):
            sides = (
                self._render_side(side)._replace(label=example.label) for side in example.sides
            )
            return [side._replace(is_rejected=bool(index)) for index, side in enumerate(sides)]
        if isinstance(example, Tokens):
            return [Rendered("", is_text=bool(example.trained[1:].all()), tokens=example)]
        if isinstance(example, Chat):
            return self._render_chat(example)
        if isinstance(example, Pair):
            return self._render_pair(example)
        if len(example.text) > 2 * LONGEST_PASSAGE:
            return [*map(self._render_text, passages(io.StringIO(example.text, newline="")))]
        return [self._render_text(example)]

    def _render_side(self, side: Chat | Pair) -> Rendered:
        first, *others = self._render(side)
        if others:
            raise BadRowError(
                f"{self._tokenizer.template_name} cannot write this side's replies in one text as "
                f"it prompts them.\nCompare only the last reply. {OTHER_TEMPLATE}"
            )
        return first

    def _render_text(self, passage: Passage) -> Rendered:
        text, is_first, is_last = passage
        text = self._without_end(text) if is_last else text
        if is_first and is_last and not text.strip():
            return Rendered(text, needs_start=True, is_text=True)
        text += self._end_of_text * is_last
        return Rendered(text, [(0, len(text))], is_first, not is_first, is_text=True)

    def _render_pair(self, pair: Pair) -> list[Rendered]:
        if self._chats and not pair.is_plain:
            reply = Message("assistant", pair.completion, trained=True)
            return self._render_chat(Chat((Message("user", pair.prompt), reply)))
        prompt = pair.prompt + pair.separator
        text = prompt + self._without_end(pair.completion)
        if not text.strip():
            return [Rendered(text, needs_start=True)]
        # A plain pair is a whole transcript, which may be rendered already.
        if is_renamed := not pair.is_plain and self._controls.are_in(text):
            text, _ = self._controls.renamed(self._controls.marked(text) + self._end_of_text)
        else:
            text += self._end_of_text
        return [Rendered(text, [(len(prompt), len(text))], True, is_renamed=is_renamed)]

    def _render_chat(self, chat: Chat) -> list[Rendered]:
        if any(turn.content.rstrip().endswith(self._ends) for turn in chat.messages):
            messages = (
                turn._replace(content=self._without_end(turn.content)) if turn.trained else turn
                for turn in chat.messages
            )
            chat = chat._replace(messages=tuple(messages))
        chats = self._chats[-1 if chat.tools else 0] if self._chats else self._tokenizer.chats()
        marked = self._controls.marked_chat(chat)
        try:
            shown = _shown(self._tokenizer, marked or chat, chats[0])
            found, examples = Prompted(marked or chat, *chats), list[Rendered]()
        except BadRowError as error:
            raise BadRowError(control_tokens.unmarked(str(error))) from None
        for text, spans, is_open in found.examples:
            if is_open:
                text = text[: spans[-1][1]] + self._end_of_text
                spans[-1] = spans[-1][0], len(text)
            places = [at for span in spans for at in span]
            text, places = shown.expanded(text, places) if shown else (text, places)
            text, places = self._controls.renamed(text, places) if marked else (text, places)
            spans = list(zip(places[::2], places[1::2], strict=True))
            examples.append(
                Rendered(text, spans, is_renamed=bool(marked), follows=bool(examples), shown=shown)
            )
        self.pictures += chat.pictures
        return [examples[0]._replace(is_chat=True, notes=found.notes), *examples[1:]]

    def _without_end(self, text: str) -> str:
        """Removes end tokens that the data brought, so that the example gets exactly one."""
        while end := next(filter(text.rstrip().endswith, self._ends), None):
            text = text.rstrip().removesuffix(end)
        return text

    def encode(self, examples: Sequence[Rendered]) -> list[Any]:
        return self._encode(examples, [example.text for example in examples])

    def _encode(self, examples: Sequence[Rendered], texts: Sequence[str]) -> list[Any]:
        encodings: dict[int, Any] = {}
        for index, (example, text) in enumerate(zip(examples, texts, strict=True)):
            if not example.is_text and (start := self._encode_start(text, example.is_renamed)):
                encodings[index] = start
        for is_renamed in {example.is_renamed for example in examples}:
            alike = [i for i, each in enumerate(examples) if each.is_renamed == is_renamed]
            whole = [index for index in alike if index not in encodings]
            found = self._backend(is_renamed).encode_batch([texts[index] for index in whole])
            encodings.update(zip(whole, found, strict=True))
        return [encodings[index] for index in range(len(examples))]

    def _encode_start(self, text: str, is_renamed: bool) -> Any:
        """`None` unless the text is far too long. The tokenizer takes 250 bytes a character."""
        if not self._most_tokens:
            return None
        length = _CHARACTERS_PER_TOKEN * self._most_tokens
        while 2 * length < len(text):
            # The last tokens may differ from the whole text's, so some are left to be cut.
            if (
                len(start := self._backend(is_renamed).encode(text[:length]))
                > self._most_tokens + 64
            ):
                self.clipped += 1
                return start
            length *= 2
        return None

    def _backend(self, is_renamed: bool) -> Any:
        return self._controls.backend if is_renamed else self._tokenizer.backend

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
        if example.shown:
            ids, trained = example.shown.spliced(ids, trained)
        return Tokens(np.array(ids, np.int32), trained, label=example.label)


def _shown(tokenizer: Tokenizer, chat: Chat, template: Template) -> Shown | None:
    if not (pictures := chat.pictures):
        return None
    processor = tokenizer.processor
    template.learn_pictures(processor.placeholder, processor.marker)
    shown = Shown(pictures, processor, tokenizer.backend.token_to_id(processor.token))
    shown.require_all(template.render(template.fitted(chat)), template.name)
    return shown


def encode_prompt(tokenizer: Tokenizer, prompt: str | Chat) -> list[int]:
    """The ids that ask for a reply."""
    leading = tokenizer.framing.leading_ids(prompt, tokenizer.backend.token_to_id)
    prompt = tokenizer.framing.prompt(prompt, tokenizer.chat_template)
    if isinstance(prompt, str) and not tokenizer.chat_template:
        return leading + tokenizer.with_ends(_as_text(tokenizer, prompt))
    chat = Chat((Message("user", prompt),)) if isinstance(prompt, str) else prompt
    return _of_chat(tokenizer, chat, prompting=True)


def encode_text(tokenizer: Tokenizer, text: str | Chat | Pair) -> list[int]:
    """The ids that a classifier reads. A prompt with its reply is as training on pairs has it."""
    if isinstance(text, str):
        return tokenizer.with_start(_as_text(tokenizer, text)) + tokenizer.trailing_ids
    if isinstance(text, Chat) and text.pictures:
        raise BadRowError("there is a picture.\nExpected text alone, for a classifier.")
    if isinstance(text, Pair) and not tokenizer.chat_template:
        whole = _as_text(tokenizer, text.prompt + text.completion)
        return tokenizer.with_start(whole + tokenizer.backend.encode(tokenizer.end_of_text()).ids)
    if isinstance(text, Pair):
        text = Chat((Message("user", text.prompt), Message("assistant", text.completion)))
    return _of_chat(tokenizer, text, prompting=False)


def _as_text(tokenizer: Tokenizer, text: str) -> list[int]:
    if not (controls := tokenizer.controls()).are_in(text):
        return list(tokenizer.backend.encode(text).ids)
    return list(controls.backend.encode(controls.renamed(controls.marked(text))[0]).ids)


def _of_chat(tokenizer: Tokenizer, chat: Chat, prompting: bool) -> list[int]:
    controls = tokenizer.controls()
    (template, _), marked = tokenizer.chats(bool(chat.tools)), controls.marked_chat(chat)
    template.require_shown(chat)
    shown = _shown(tokenizer, marked or chat, template)
    text = template.render(template.fitted(marked or chat), prompting)
    text = shown.expanded(text)[0] if shown else text
    if marked:
        ids = controls.backend.encode(controls.renamed(text)[0]).ids
    else:
        ids = tokenizer.backend.encode(text).ids
    return list(shown.spliced(ids)[0].tolist() if shown else ids)

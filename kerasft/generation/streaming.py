"""Turns a reply's tokens into text as they come, and never gives text that would later change."""

from collections.abc import Iterable, Iterator

from kerasft.generation.prompts import Prompt
from kerasft.generation.sampling import Stops
from kerasft.planning import budget

# No vocabulary has this character, so it is spelled in bytes if the tokenizer has them.
_UNKNOWN = "\U0010ffff"


class Stream:
    """Gives a piece of text, perhaps empty, for each token. Joined, they are `Prompt.reply`.

    The `DecodeStream` of `tokenizers` does not serve: it gives out a character spelled in
    SentencePiece's byte tokens at once, though one bad byte later in the run spoils all of the run.

    Attributes:
        is_cut: Whether the tokens ran out before the model ended its reply.
    """

    def __init__(self, prompt: Prompt, tokens: Iterable[int], stops: Stops) -> None:
        assert prompt.tokenizer is not None
        self._prompt, self._tokens, self._stops = prompt, tokens, stops
        self._stray_byte = prompt.tokenizer.encode(_UNKNOWN)[-1:]
        self.is_cut = False

    def __iter__(self) -> Iterator[str]:
        new: list[int] = []
        given = 0
        with budget.explaining(lambda: None, "Shorten the chat, or lower max_new_tokens."):
            for token in self._tokens:
                new.append(token)
                piece = self._settled(new, given)
                given += len(piece)
                yield piece
        self.is_cut = not self._stops.end(new)
        yield self._stops.before(self._text(new))[given:]

    def _settled(self, new: list[int], start: int) -> str:
        """The text from `start` on, up to where a next token could complete it or spoil it."""
        text, spoiled = self._text(new)[start:], self._text(new + self._stray_byte)[start:]
        while not spoiled.startswith(text):
            text = text[:-1]
        return self._stops.certain(text.rstrip("\N{REPLACEMENT CHARACTER}"))

    def _text(self, new: list[int]) -> str:
        return str(self._prompt.reply(new, Stops(self._stops.ids)))

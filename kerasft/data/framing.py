"""How a prompt and its reply are laid out for a model: as one sequence, or as an encoder's and a
decoder's. The rest of the pipeline works on any number of such sides."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kerasft._internal.errors import InputError
from kerasft.data import fitting
from kerasft.data.batch import Batch, EncoderInputs
from kerasft.data.chats.messages import PICTURE, Chat
from kerasft.data.fitting import Cuts
from kerasft.data.rows import Sharing, build_batch
from kerasft.data.selection import Selection
from kerasft.data.sounds.sound import Sound
from kerasft.data.sources.base import BadRowError
from kerasft.data.store import Tokens
from kerasft.data.unified_io import batching
from kerasft.data.unified_io.scenes import Scene
from kerasft.ops.mask import Mask

Rows = Sequence[Sequence[Tokens]]
_ROLES = (["user"], ["system", "user"])
# What Unified-IO 2 is told to reply with. A prompt may begin with another of its kinds of task.
TASKS = {"text": "[Text] [S]", "picture": "[Image] [S]", "sound": "[Audio] [S]"}
_TASK = re.compile(r"\[(Text|Image|Audio)\] \[[SRX]\]")


@dataclass(frozen=True)
class Framing:
    """A decoder's: the reply goes on from its prompt."""

    # Whether chats are written by a template, whose markers are the special tokens. If not, the
    # special tokens are sentinels, which the data is made of.
    has_turns: ClassVar[bool] = True
    # Whether an encoder takes pictures and sound, with no template to place them.
    has_senses: ClassVar[bool] = False

    def closed(self, ids: list[int], end_id: Callable[[], int]) -> list[int]:
        """A text's ids, as the model reads them."""
        return ids

    def prompt(self, prompt: str | Chat, template: str | None) -> str | Chat:
        return prompt

    def leading_ids(self, prompt: str | Chat, id_of: Callable[[str], int]) -> list[int]:
        """Those that come before a prompt's text, for its pictures and sound."""
        return []

    def context(self, prompt: list[int]) -> list[int]:
        """The part of a prompt that is in the same sequence as the reply."""
        return prompt

    def cut_prompt(self, ids: list[int], max_length: int) -> list[int]:
        """As training cuts it, if it keeps the example."""
        return ids

    def side_lengths(self, examples: Selection) -> NDArray[np.int32]:
        """`[sides, examples]`: the room that each takes in each side's row."""
        return examples.lengths[None]

    def sequence_lengths(self, examples: Selection) -> NDArray[np.int32]:
        """`[2, examples]`, with zero for an example that has only one sequence."""
        return np.stack([examples.table["second"], examples.lengths - examples.table["second"]])

    def sequences(self, example: Tokens) -> list[Tokens]:
        return example.sides()

    def example(self, prompt: Sequence[int], reply: Sequence[int]) -> Tokens:
        ids = np.array([*prompt, *reply], np.int32)
        return Tokens(ids, np.arange(len(ids)) >= len(prompt))

    def lengths_of(self, example: Tokens) -> list[int]:
        """As `side_lengths`, for one."""
        return [len(example)]

    def fit(self, records: Selection, max_length: int, piece_length: int) -> tuple[Selection, Cuts]:
        return fitting.fit(records, max_length, piece_length)

    def batch(self, rows: Rows, lengths: Sequence[int], sharing: Sharing) -> Batch:
        return build_batch(rows, lengths[-1], sharing)

    def with_room(self, batch: Batch) -> Batch:
        """For a plan: with empty arrays for any pictures and sound that an encoder takes."""
        return batch


@dataclass(frozen=True)
class Seq2SeqFraming(Framing):
    """An example is stored as its source and then its target, each with the end token.

    Its `second` is the place of the source's end token, so a cut of the first stretch keeps that.
    """

    has_turns: ClassVar[bool] = False
    # The token that the decoder starts from.
    start_id: int

    def closed(self, ids: list[int], end_id: Callable[[], int]) -> list[int]:
        return ids if ids[-1:] == [end_id()] else [*ids, end_id()]

    def prompt(self, prompt: str | Chat, template: str | None) -> str:
        if template:
            raise InputError(
                "A chat template does not apply to an encoder-decoder model, which reads a prompt "
                "as it is. Give --chat-template none, or set model.tokenizer.chat_template = None."
            )
        if isinstance(prompt, str):
            return prompt
        roles = [message.role for message in prompt.messages]
        if roles not in _ROLES or prompt.tools or prompt.variables:
            found = "tools or a template's values" if roles in _ROLES else ", ".join(roles)
            raise BadRowError(
                f"the turns before the reply are not one user's turn. Found: {found or 'none'}.\n"
                "An encoder-decoder model has no chat template, so it takes only that and a system "
                "turn."
            )
        return "\n\n".join(message.content for message in prompt.messages)

    def context(self, prompt: list[int]) -> list[int]:
        return []

    def cut_prompt(self, ids: list[int], max_length: int) -> list[int]:
        return ids[:-1][: max_length - 1] + ids[-1:]

    def side_lengths(self, examples: Selection) -> NDArray[np.int32]:
        sources = examples.table["second"] + 1
        return np.stack([sources, examples.lengths - sources])

    sequence_lengths = side_lengths

    def sequences(self, example: Tokens) -> list[Tokens]:
        return [example]

    def example(self, prompt: Sequence[int], reply: Sequence[int]) -> Tokens:
        return replace(super().example(prompt, reply), second=len(prompt) - 1)

    def lengths_of(self, example: Tokens) -> list[int]:
        return [example.second + 1, len(example) - example.second - 1]

    def fit(self, records: Selection, max_length: int, piece_length: int) -> tuple[Selection, Cuts]:
        """A source that is cut keeps its end token. A target does not, since it has not ended."""
        examples = records.where(records.table["targets"] > 0)
        table, whole = examples.table, examples.lengths.copy()
        sources, targets = np.minimum(self.side_lengths(examples), max_length)
        table["second"], table["length"] = sources - 1, sources + targets
        table["first_target"], table["targets"] = sources, targets
        lost = whole - examples.lengths
        cuts = int(np.count_nonzero(lost)), int(lost.sum())
        return examples, Cuts(*cuts, 0, 0, len(records) - len(examples))

    def batch(self, rows: Rows, lengths: Sequence[int], sharing: Sharing) -> Batch:
        sources = [[each.part(0, each.second + 1) for each in row] for row in rows]
        targets = [[each.part(each.second + 1, len(each)) for each in row] for row in rows]
        read, written = build_batch(sources, lengths[0]), build_batch(targets, lengths[1])
        own, last, count = (np.zeros_like(read.token_ids) for _ in range(3))
        for row, sides in enumerate(zip(sources, targets, strict=True)):
            sizes, replies = (np.array([*map(len, side)], int) for side in sides)
            for array, values in (own, sizes), (last, replies.cumsum() - 1), (count, replies):
                array[row, : sizes.sum()] = np.repeat(values, sizes)
        before = np.where(written.positions, np.roll(written.token_ids, 1, 1), self.start_id)
        masks = Mask(read.mask.last_query, own), read.padding_mask, Mask(last, count)
        return written._replace(
            token_ids=before * written.padding_mask,
            target_ids=written.token_ids,
            target_weights=written.padding_mask.astype(np.float32),
            encoder=EncoderInputs(read.token_ids, read.positions, *masks),
        )


@dataclass(frozen=True)
class UnifiedIOFraming(Seq2SeqFraming):
    """A source has its pictures and sound, the kind of reply that it asks for, and its text."""

    has_senses: ClassVar[bool] = True
    model_type: ClassVar[str] = "unified_io_2"

    def prompt(self, prompt: str | Chat, template: str | None) -> str:
        text = super().prompt(prompt, template)
        if isinstance(prompt, Chat) and prompt.pictures:
            text = " ".join(filter(None, map(str.strip, text.split(PICTURE))))
        return text if _TASK.match(text) else f"{TASKS['text']} {text}"

    def leading_ids(self, prompt: str | Chat, id_of: Callable[[str], int]) -> list[int]:
        if isinstance(prompt, str) or not (media := prompt.pictures):
            return []
        name = "audio" if all(isinstance(each, Sound) for each in media) else "image"
        return Scene.of(media, id_of(f"\N{LOWER ONE EIGHTH BLOCK}<{name}_input>")).ids.tolist()

    def cut_prompt(self, ids: list[int], max_length: int) -> list[int]:
        _require_text(cut := super().cut_prompt(ids, max_length), max_length)
        return cut

    def fit(self, records: Selection, max_length: int, piece_length: int) -> tuple[Selection, Cuts]:
        examples, cuts = super().fit(records, max_length, piece_length)
        for number in np.flatnonzero(examples.table["second"] + 1 == max_length).tolist():
            _require_text(examples[number].ids[:max_length].tolist(), max_length)
        return examples, cuts

    def batch(self, rows: Rows, lengths: Sequence[int], sharing: Sharing) -> Batch:
        found = super().batch(rows, lengths, sharing)
        assert found.encoder
        ids, senses = batching.read(found.encoder.token_ids)
        return found._replace(encoder=found.encoder._replace(token_ids=ids, senses=senses))

    def with_room(self, batch: Batch) -> Batch:
        assert batch.encoder
        senses = batching.empty(*batch.encoder.token_ids.shape)
        return batch._replace(encoder=batch.encoder._replace(senses=senses))


def _require_text(source: list[int], max_length: int) -> None:
    if min(source[-2:]) < 0:
        raise InputError(
            f"A prompt's pictures and sound leave no room for its text within {max_length:,} "
            "tokens: a square picture takes 576, and a sound 128. Raise --max-length (in Python, "
            "max_length=), or leave it out."
        )


def framing_of(config: Mapping[str, Any]) -> Framing:
    start_id = config.get("decoder_start_token_id") if config.get("is_encoder_decoder") else None
    kind = (
        UnifiedIOFraming
        if config.get("model_type") == UnifiedIOFraming.model_type
        else Seq2SeqFraming
    )
    return Framing() if start_id is None else kind(start_id)

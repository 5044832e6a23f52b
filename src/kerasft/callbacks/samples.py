"""The model's replies to a few prompts, as training goes."""

import contextlib
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from kerasft.callbacks.logger import Guarded
from kerasft.errors import InputError, require_at_least
from kerasft.models.prompts import Prompt, read_prompts
from kerasft.notices import inert, notify


class SampleReplies(Guarded):
    """Prints greedy replies before training, every so many steps, and after it.

    Attributes:
        prompts: As text, with their chat template.
        replies: By step, the reply to each prompt. A checkpoint keeps the first and the latest.

    Example:
        samples = kerasft.callbacks.SampleReplies(["Name a colour."], every_steps=100)
    """

    def __init__(
        self, prompts: Sequence[Any], *, every_steps: int | None = None, max_new_tokens: int = 48
    ) -> None:
        super().__init__()
        require_at_least("every_steps", every_steps, 1)
        require_at_least("max_new_tokens", max_new_tokens, 1)
        self._given, self._every, self._limit = prompts, every_steps, max_new_tokens
        self.prompts: list[str] = []
        self.replies: dict[int, list[str]] = {}

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        tokenizer, spec = self.model.tokenizer, self.model.backbone.spec
        read, _ = read_prompts(self._given, tokenizer, spec)
        if not read or tokenizer is None:
            raise InputError("SampleReplies needs prompts, and a model with a tokenizer.")
        self._read = [Prompt(prompt.ids, tokenizer) for prompt in read]
        for prompt in read:
            prompt.limit(spec, self._limit, None)
        self.prompts, self.replies = [tokenizer.decode(prompt.ids) for prompt in read], {}
        yield

    def get_state(self) -> dict[str, Any]:
        steps = sorted(self.replies)
        kept = {str(step): self.replies[step] for step in steps[:1] + steps[-1:]}
        return {"prompts": self.prompts, "replies": kept}

    def set_state(self, state: dict[str, Any]) -> None:
        if state["prompts"] == self.prompts:
            self.replies = {int(step): replies for step, replies in state["replies"].items()}

    def on_train_begin(self, logs: Any = None) -> None:
        if self.cursor.saved_step is None:
            self._sample(show=bool(self._every))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._every and self.cursor.step % self._every == 0 and not self.cursor.paused_by:
            self._sample(show=True)

    def on_train_end(self, logs: Any = None) -> None:
        if not self.cursor.paused_by and self.cursor.step not in self.replies:
            self._sample(show=True)

    def _sample(self, show: bool) -> None:
        with self.guard():
            found = self.model.generate(self._read, max_new_tokens=self._limit)
            self.replies[self.cursor.step] = found
            if show:
                lines = (textwrap.shorten(inert(reply), 200) for reply in found)
                notify("\n  ".join([f"Replies after step {self.cursor.step:,}:", *lines]))

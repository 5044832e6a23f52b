"""The model's replies to a few prompts, as training goes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from kerasft._internal.errors import InputError, require_at_least
from kerasft._internal.notices import inert, notify
from kerasft.callbacks.logger import Guarded
from kerasft.generation.prompts import Prompt, read_prompts
from kerasft.generation.sampling import Stops
from kerasft.saving import towers
from kerasft.training.run import Run, Samples

# How much of a text the console shows. The report has all of it.
_WIDTH = 200


class SampleReplies(Guarded):
    """Prints greedy replies before training, every so many steps, and after it.

    Args:
        prompts: As `generate` takes them.
        expected: The right reply to each, to show beside the model's: text, token ids or `None`.

    Attributes:
        prompts: As text, with their chat template.
        expected: As text.
        replies: By step, the reply to each prompt. A checkpoint keeps the first and the latest.

    Example:
        samples = kerasft.callbacks.SampleReplies(["Name a colour."], every_steps=100)
    """

    def __init__(
        self,
        prompts: Sequence[Any],
        *,
        every_steps: int | None = None,
        max_new_tokens: int = 48,
        expected: Sequence[str | list[int] | None] | None = None,
    ) -> None:
        super().__init__()
        require_at_least("every_steps", every_steps, 1)
        require_at_least("max_new_tokens", max_new_tokens, 1)
        self._given, self._every, self._limit = prompts, every_steps, max_new_tokens
        self._answers = [expected] if isinstance(expected, str) else expected
        self._read: list[Prompt] = []
        self.prompts: list[str] = []
        self.expected: list[str] = []
        self.replies: dict[int, list[str]] = {}

    def join(self, run: Run) -> None:
        model = self.model
        self._read, _ = read_prompts(self._given, model.tokenizer, model.backbone.spec)
        if any(prompt.pictures for prompt in self._read):
            towers.load(model.backbone, model.origin)
        run.samples = lambda: Samples(
            self.prompts, self.expected, self.replies, [each.pictures for each in self._read]
        )

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        tokenizer, spec = self.model.tokenizer, self.model.backbone.spec
        read = self._read
        if not read or tokenizer is None:
            raise InputError("SampleReplies needs prompts, and a model with a tokenizer.")
        answers = [None] * len(read) if self._answers is None else self._answers
        if len(answers) != len(read):
            raise InputError(
                f"expected needs a reply for each of the {len(read)} prompts. "
                f"Received: {len(answers)}."
            )
        self._read = [Prompt(prompt.ids, tokenizer) for prompt in read]
        for prompt in read:
            prompt.limit(spec, self._limit, None)
        self.prompts, self.replies = [tokenizer.decode(prompt.ids) for prompt in read], {}
        ends = Stops(tokenizer.end_ids())
        self.expected = [
            str(prompt.reply(answer, ends) if answer and isinstance(answer, list) else answer or "")
            for prompt, answer in zip(self._read, answers, strict=True)
        ]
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

    def acts_after(self, step: int) -> bool:
        return bool(self._every and step % self._every == 0)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.acts_after(self.cursor.step) and not self.cursor.paused_by:
            self._sample(show=True)

    def on_train_end(self, logs: Any = None) -> None:
        if not self.cursor.paused_by and self.cursor.step not in self.replies:
            self._sample(show=True)

    def _sample(self, show: bool) -> None:
        with self.guard():
            found = self.model.generate(self._read, max_new_tokens=self._limit)
            self.replies[self.cursor.step] = found
            if show:
                lines = [f"Replies after step {self.cursor.step:,}:"]
                for prompt, expected, reply in zip(self.prompts, self.expected, found, strict=True):
                    # The question is at a prompt's end, after any system prompt.
                    lines.append(f"prompt:     {_one_line(prompt, keeps_end=True)}")
                    lines += [f"  expected: {_one_line(expected)}"] * bool(expected)
                    lines.append(f"  reply:    {_one_line(reply)}")
                notify("\n  ".join(lines))


def _one_line(text: str, keeps_end: bool = False) -> str:
    text = inert(" ".join(text.split()))
    if len(text) <= _WIDTH:
        return text
    return f"...{text[-_WIDTH:]}" if keeps_end else f"{text[:_WIDTH]}..."

"""The history of a chat, kept within the model's context."""

import bisect
from typing import Any, NamedTuple

from kerasft._internal.errors import InputError
from kerasft._internal.notices import count, warn
from kerasft.data.chats.template import OTHER_TEMPLATE
from kerasft.data.tokenizer import Tokenizer
from kerasft.families.spec import Spec
from kerasft.generation.prompts import Prompt, read_prompts

# A user's: a text, or parts with pictures.
Content = str | list[dict[str, Any]]


class Turn(NamedTuple):
    prompt: Prompt
    # The most tokens in the reply.
    limit: int


class Conversation:
    """Holds whole exchanges only, so the roles alternate whatever becomes of a reply."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        spec: Spec,
        system: str | None,
        max_new_tokens: int,
        variables: Any = None,
    ) -> None:
        spec.require("chats", "A chat", "Use `kerasft generate`.")
        if not tokenizer.chat_template:
            raise InputError(
                f"This model has no chat template, so it cannot hold a chat.\n{OTHER_TEMPLATE} "
                "To continue plain text, use `kerasft generate`."
            )
        self._tokenizer, self._spec, self._max_new_tokens = tokenizer, spec, max_new_tokens
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._variables = variables
        self._exchanges: list[tuple[Content, str]] = []
        self.context = spec.position_limit or tokenizer.context_length
        # What would fail every turn fails now, before any weight is read.
        self._turn("Hi", dropped=0, subject="The system prompt" if system else "The chat template")

    def ask(self, text: Content) -> Turn:
        """Drops the oldest exchanges if the reply needs their room. A refusal drops none."""
        dropped = 0
        if self.context:
            longest = self.context - min(self._max_new_tokens, self.context // 2)

            def fits(dropped: int) -> bool:
                return len(self._prompt(text, dropped).ids) <= longest

            if not fits(0):
                dropped = bisect.bisect_left(range(len(self._exchanges)), True, key=fits)
        turn = self._turn(text, dropped, "This message")
        if dropped:
            del self._exchanges[:dropped]
            warn(
                f"The chat has outgrown the model's context of {self.context:,} tokens. Dropped "
                f"the oldest {count(dropped, 'exchange')}, and kept {len(self._exchanges):,}."
            )
        return turn

    def add(self, text: Content, reply: str) -> None:
        self._exchanges.append((text, reply))

    def clear(self) -> None:
        self._exchanges.clear()

    def _turn(self, text: Content, dropped: int, subject: str) -> Turn:
        prompt = self._prompt(text, dropped)
        if self.context and len(prompt.ids) >= self.context:
            raise InputError(
                f"{subject} makes a prompt of {len(prompt.ids):,} tokens, which leaves no room for "
                f"a reply in the model's context of {self.context:,}. Shorten it."
            )
        return Turn(prompt, prompt.limit(self._spec, self._max_new_tokens, self.context))

    def _prompt(self, text: Content, dropped: int) -> Prompt:
        messages = list[dict[str, Any]](self._system)
        for asked, reply in self._exchanges[dropped:]:
            messages += {"role": "user", "content": asked}, {"role": "assistant", "content": reply}
        messages.append({"role": "user", "content": text})
        return read_prompts(messages, self._tokenizer, self._spec, None, self._variables)[0][0]

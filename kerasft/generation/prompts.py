"""From the prompts that `generate` accepts to token ids, and from new ids back to replies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from kerasft._internal import defaults
from kerasft._internal.errors import InputError, require_at_least
from kerasft.data import fields
from kerasft.data.chats.messages import Chat, parse_messages, parse_tools
from kerasft.data.encoding import encode_prompt
from kerasft.data.pictures import views
from kerasft.data.pictures.picture import Picture
from kerasft.data.pictures.placing import Gallery, placed
from kerasft.data.tokenizer import Tokenizer
from kerasft.families.spec import Spec
from kerasft.generation.sampling import Stops

_MOST_NEW_TOKENS = 2**20


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    # Set if the prompt was text, and so the reply should be.
    tokenizer: Tokenizer | None = None
    # Those that its negative ids stand for, which it keeps loaded.
    pictures: Sequence[Picture] = field(init=False, default=())

    def __post_init__(self) -> None:
        if -(2**31) <= min(self.ids, default=0) < 0 <= max(self.ids) < 2**31:
            object.__setattr__(self, "pictures", views.pictures_in(self.ids))

    def limit(self, spec: Spec, max_new_tokens: int | None, max_length: int | None) -> int:
        """The most tokens that may follow."""
        require_at_least("max_new_tokens", max_new_tokens, 1)
        totals = [total for total in (max_length, spec.position_limit) if total is not None]
        used = spec.reply_start(len(self.ids))
        if totals and used >= min(totals):
            raise InputError(
                f"A prompt has {len(self.ids):,} tokens, which leaves no room for a reply within "
                f"{min(totals):,}. Shorten it, or raise max_length if the model allows."
            )
        wanted = max_new_tokens or max_length or defaults.MAX_NEW_TOKENS
        limit = min([wanted, *(total - used for total in totals)])
        if limit > _MOST_NEW_TOKENS:
            raise InputError(
                f"A reply may have up to {_MOST_NEW_TOKENS:,} tokens. Received: {limit:,}. "
                "Lower max_new_tokens."
            )
        return limit

    def reply(self, new: list[int], stops: Stops) -> str | list[int]:
        """A text is without the token or the string that ended it."""
        if self.tokenizer is None:
            return new
        new = new[:-1] if new[-1] in stops.ids else new
        before = [] if self.tokenizer.chat_template else self.tokenizer.framing.context(self.ids)
        # Decoded alone, a continuation loses its leading space with some tokenizers.
        return stops.before(
            self.tokenizer.decode(before + new)[len(self.tokenizer.decode(before)) :]
        )


def read_prompts(
    value: Any, tokenizer: Tokenizer | None, spec: Spec, tools: Any = None, variables: Any = None
) -> tuple[list[Prompt], bool]:
    """The prompts, and whether they came as a batch."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Sequence):
        raise InputError(
            "A prompt is a string, a list of messages or a list of token ids; a batch is a list "
            f"of prompts. Received: {type(value).__name__}."
        )
    single = isinstance(value, str) or any(
        isinstance(item, Mapping | Integral) for item in value[:1]
    )
    items, tools = [value] if single else value, parse_tools(tools, "tools")
    variables = variables and fields.structure(variables, "chat_template_kwargs", Mapping, "a dict")
    return [_read(item, tokenizer, spec, tools, variables) for item in items], not single


def _read(
    value: Any, tokenizer: Tokenizer | None, spec: Spec, tools: Any, variables: Any
) -> Prompt:
    if isinstance(value, Prompt):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    is_list = isinstance(value, list | tuple)
    if is_list and all(isinstance(item, Integral) for item in value):
        if tools or variables:
            given = "tools" if tools else "chat_template_kwargs"
            raise InputError(f"{given} go into a chat's text, so a prompt cannot be token ids.")
        prompt = Prompt([int(item) for item in value])
    elif tokenizer is None:
        raise InputError("This model has no tokenizer.json, so a prompt must be token ids.")
    else:
        if (tools or variables) and isinstance(value, str):
            value = [{"role": "user", "content": value}]
        if not isinstance(value, str):
            chat = Chat(parse_messages(value, "messages"), tools, variables)
            gallery = Gallery(Path(), hears=tokenizer.framing.has_senses)
            value = placed(chat, (), gallery if tokenizer.sees_pictures else None)
        prompt = Prompt(encode_prompt(tokenizer, value), tokenizer)
    if not prompt.ids:
        raise InputError("A prompt is empty. Give it at least one token.")
    spec.require_token(max(prompt.ids))
    spec.require_token(min(views.as_tokens(prompt.ids)))
    return prompt


def read_stop_ids(value: Any, automatic: Callable[[], list[int]]) -> list[int]:
    if isinstance(value, str) and value == "auto":
        return automatic()
    ids = [] if value is None else np.ravel(value).tolist()
    if not all(isinstance(token_id, int) for token_id in ids):
        raise InputError(f'stop_token_ids must be token ids, "auto" or None. Received: {value!r}.')
    return ids

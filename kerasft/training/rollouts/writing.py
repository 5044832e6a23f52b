"""The model's completions of some prompts, over several turns if it calls tools."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np

from kerasft._internal.errors import InputError
from kerasft.data.chats.calls import CallForm
from kerasft.data.chats.messages import Call, Chat, Message, as_dict
from kerasft.data.dataset import Dataset
from kerasft.data.encoding import encode_prompt
from kerasft.data.prompts import Question
from kerasft.data.selection import Selection
from kerasft.data.sources.base import BadRowError
from kerasft.data.store import Tokens
from kerasft.distribution import hosts
from kerasft.generation.prompts import Prompt
from kerasft.generation.sampling import Sampling, Stops
from kerasft.planning import budget
from kerasft.rewards.scoring import Answered
from kerasft.rewards.tools import Tools
from kerasft.training.planner import Planner


@dataclass
class Completion:
    prompt: list[int]
    ids: list[int] = field(default_factory=list)
    # For each of the ids, whether the model wrote it. The others are tools' results.
    is_own: list[bool] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    has_ended: bool = False
    calls: int = 0
    failed_calls: int = 0

    def example(self) -> Tokens:
        trained = np.array([False] * len(self.prompt) + self.is_own)
        return Tokens(np.array(self.prompt + self.ids, np.int32), trained)

    def to(self, question: Question) -> Answered:
        is_text = isinstance(question.shown, str)
        shown = self.messages[-1].content if is_text else [*map(as_dict, self.messages)]
        return Answered(question, shown, self.ids)


class Prompting:
    """Gives prompts the tools and the template's values that a loss has."""

    def __init__(
        self, tokenizer: Any, tools: Tools | None = None, variables: Mapping[str, Any] | None = None
    ) -> None:
        self._tokenizer, self.tools, self._variables = tokenizer, tools or Tools([]), variables

    def __call__(self, examples: Selection) -> list[list[int]]:
        if not (self.tools or self._variables):
            return [example.ids.tolist() for example in examples]
        return [*map(self._encoded, examples.annotations())]

    def longest(self, data: Dataset) -> int:
        return max(map(len, self(data.unmixed)))

    def _encoded(self, question: Question) -> list[int]:
        chat = question.text
        chat = Chat((Message("user", chat),)) if isinstance(chat, str) else chat
        variables = {**(self._variables or {}), **(chat.variables or {})}
        chat = Chat(chat.messages, self.tools.schemas or chat.tools, variables)
        try:
            return encode_prompt(self._tokenizer, chat)
        except BadRowError as error:
            raise InputError(f"{question.place}: {error}") from None


class Writer:
    def __init__(
        self, model: keras.Model, planner: Planner, limit: int, tools: Tools | None = None
    ) -> None:
        self._model, self._planner, self._limit, self._tools = model, planner, limit, tools
        self._stops = Stops(model.origin.stop_ids(model.tokenizer))
        self._form = CallForm(model.tokenizer, tools.schemas, self._stops.ids) if tools else None

    def __call__(self, prompts: Sequence[list[int]], sampling: Sampling) -> list[Completion]:
        batch_size = self._planner.replies_at_once(
            len(prompts), max(map(len, prompts)) + self._limit
        )
        spec, completions = self._model.backbone.spec, [Completion(prompt) for prompt in prompts]
        going = [(each, Prompt(each.prompt).limit(spec, self._limit, None)) for each in completions]
        while going:
            texts = [each.prompt + each.ids for each, _ in going]
            limits = [limit - len(each.ids) for each, limit in going]
            with budget.explaining(lambda: None, "Lower max_completion_length."):
                replies = self._model.generator(texts, limits, self._stops, sampling, batch_size)
            for (each, _), reply in zip(going, replies, strict=True):
                each.ids, each.is_own = each.ids + reply.ids, each.is_own + [True] * len(reply.ids)
                each.entropies, each.has_ended = each.entropies + reply.entropies, reply.has_ended
                each.messages.append(self._message(reply.ids, reply.has_ended))
            going = self._with_results([pair for pair in going if pair[0].messages[-1].calls])
            sampling = replace(sampling, seed=(sampling.seed or 0) + 2)
        return completions

    def _message(self, ids: list[int], has_ended: bool) -> Message:
        """As in TRL, its text has no special tokens."""
        backend, calls = self._model.tokenizer.backend, list[Call]()
        ids = ids[: len(ids) - has_ended]
        if self._form and has_ended:
            content, calls = self._form.read(self._model.tokenizer.decode(ids))
            ids = backend.encode(content).ids if calls else ids
        return Message(
            "assistant", backend.decode(ids, skip_special_tokens=True), calls=tuple(calls)
        )

    def _with_results(self, calling: list[tuple[Completion, int]]) -> list[tuple[Completion, int]]:
        """Runs their calls, and gives those that then have room for another turn."""
        if not calling:
            return []
        assert self._tools
        assert self._form
        run, going = self._tools.run, []
        found = hosts.on_first(
            lambda: [[*map(run, each.messages[-1].calls)] for each, _ in calling]
        )
        for (each, limit), outcomes in zip(calling, found, strict=True):
            calls, (results, failures) = each.messages[-1].calls, zip(*outcomes, strict=True)
            each.calls, each.failed_calls = (
                each.calls + len(calls),
                each.failed_calls + sum(failures),
            )
            ids = self._form.results(calls, results)
            if ids and len(each.ids) + len(ids) < limit:
                each.ids, each.is_own = each.ids + ids, each.is_own + [False] * len(ids)
                for call, result in zip(calls, results, strict=True):
                    each.messages.append(Message("tool", result, labels=(("name", call.name),)))
                going.append((each, limit))
        return going

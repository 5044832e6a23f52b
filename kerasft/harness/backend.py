"""A kerasft model as lm-eval takes one. It tokenizes, cuts and stops as lm-eval's `hf` does."""

import collections
import json
from collections.abc import Sequence
from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm import tqdm

from kerasft._internal import defaults
from kerasft._internal.errors import InputError
from kerasft.data.chats.messages import Chat, parse_messages
from kerasft.objectives.next_token import NextToken
from kerasft.tasks.language_model import LanguageModel
from kerasft.training.likelihoods import Likelihood, Scorer
from kerasft.training.step import Options, Step

_SAMPLING = ("top_k", "top_p", "min_p")
# How many times as many prompts as are decoded at once go between two updates of the bar.
_BATCHES_AT_A_TIME = 16


class Backend(TemplateLM):
    def __init__(self, model: LanguageModel, max_length: int | None, batch_size: int) -> None:
        super().__init__()
        assert model.tokenizer
        self._model, self._tokenizer, self._batch_size = model, model.tokenizer, batch_size
        self._spec, framing = model.backbone.spec, model.tokenizer.framing
        self._spec.require_length(max_length or 0)
        self.max_length = max_length or self._spec.context_length
        self.backend = "causal" if framing.has_turns else "seq2seq"
        self._score = Scorer(Step(model.backbone, model.head, NextToken(), Options()), framing)

    @property
    def eot_token_id(self) -> int:
        return int(self._tokenizer.backend.token_to_id(self._tokenizer.end_of_text()))

    @property
    def prefix_token_id(self) -> int:
        return int(self._tokenizer.backend.token_to_id(self._tokenizer.before_text()))

    @property
    def tokenizer_name(self) -> str:
        return str(self._tokenizer.identity()[0])

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is False:
            return list(self._tokenizer.backend.encode(string).ids)
        return self._tokenizer.encode(string)

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        """Without the prompt, the last message is the start of the reply, and stays open."""
        template, chat = self._tokenizer.chats()[0], Chat(parse_messages(chat_history, "messages"))
        text = template.render(template.fitted(chat), add_generation_prompt)
        if add_generation_prompt:
            return text
        last = chat.messages[-1].content
        if not last.strip():
            return self.apply_chat_template(chat_history[:-1])
        return "".join(text.rpartition(last if last in text else last.strip())[:2])

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[Likelihood]:
        pairs = []
        for _texts, context, continuation in requests:
            room = self._room(len(continuation) - 1, "A continuation")
            pairs.append((context[-room:], continuation[-self.max_length :]))
        with _progress("Scoring", len(pairs)) as bar, self._model.backbone.distribution.scope():
            return self._score(pairs, bar.update)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        def windows(text: str) -> list[Any]:
            ids, start = self.tok_encode(text), self.prefix_token_id
            found = utils.get_rolling_token_windows(ids, start, self.max_length, 1)
            return [(None, *utils.make_disjoint_window(window)) for window in found]

        texts = [windows(*request.args) for request in requests]
        found = iter(self._loglikelihood_tokens([window for text in texts for window in text]))
        return [sum(next(found).log_probability for _ in text) for text in texts]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        alike, replies = collections.defaultdict[str, list[int]](list), dict[int, str]()
        for number, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(number)
        size = self._batch_size * _BATCHES_AT_A_TIME
        with _progress("Generating", len(requests)) as bar:
            for asked, numbers in alike.items():
                for start in range(0, len(numbers), size):
                    own = numbers[start : start + size]
                    prompts = [requests[number].args[0] for number in own]
                    found = self._replies(prompts, json.loads(asked), seed=own[0])
                    replies.update(zip(own, found, strict=True))
                    bar.update(len(own))
        return [replies[number] for number in range(len(requests))]

    def _replies(self, prompts: list[str], asked: dict[str, Any], seed: int) -> list[str]:
        asked = dict(normalize_gen_kwargs(asked, defaults.MAX_NEW_TOKENS))
        stops, limit = [*filter(None, asked.pop("until"))], asked.pop("max_gen_toks")
        room = self._room(limit, "The longest reply")
        replies = self._model.generate(
            [self.tok_encode(prompt)[-room:] for prompt in prompts],
            max_new_tokens=limit,
            stop_strings=stops,
            batch_size=self._batch_size,
            seed=seed,
            **self._sampling(asked),
        )
        texts = self._tokenizer.backend.decode_batch(replies, skip_special_tokens=True)
        return [postprocess_generated_text(text, stops, None) for text in texts]

    def _sampling(self, asked: dict[str, Any]) -> dict[str, Any]:
        """As in transformers, the model's generation config fills in what a task leaves out."""
        known = {"do_sample", "temperature", "repetition_penalty", *_SAMPLING}
        if unknown := [
            name for name in asked if name not in known and asked[name] not in (1, None)
        ]:
            raise InputError(
                f"A task generates with {unknown[0]}={asked[unknown[0]]!r}, which kerasft does not "
                "implement. Take it out of a copy of the task's generation_kwargs."
            )
        given = {"temperature": 1.0} | self._model.origin.generation_config | asked
        names = ["repetition_penalty", *(("temperature", *_SAMPLING) * asked["do_sample"])]
        return {name: given[name] for name in names if given.get(name)}

    def _room(self, tokens: int, what: str) -> int:
        """For a context, of which the end is kept."""
        room = self.max_length - len(self._tokenizer.framing.context([0] * tokens))
        if room < 1:
            raise InputError(
                f"{what} has {tokens:,} tokens or more, which leaves no room for its context "
                f"within {self.max_length:,}. Raise --max-length, if the model allows."
            )
        return room


def _progress(title: str, total: int) -> Any:
    return tqdm(desc=title, total=total, disable=None, leave=False)

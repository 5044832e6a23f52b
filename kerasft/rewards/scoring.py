"""Calls reward functions as TRL does, and names the function and the row of any fault."""

import collections
import copy
import inspect
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerasft._internal.errors import InputError, RewardError, suggest
from kerasft.data.layouts import listed
from kerasft.data.prompts import Question
from kerasft.data.tokenizer import Tokenizer
from kerasft.rewards import built_in, functions

_TRIED_ROWS = 4


class Answered(NamedTuple):
    question: Question
    # A string or messages, as the question's prompt is.
    completion: Any
    ids: Sequence[int]


class Scores(NamedTuple):
    # `[completions, functions]`, with NaN where a function gave `None`.
    values: NDArray[np.float64]
    # The means of what they gave to `log_metric`.
    logged: dict[str, float]


class Rewards:
    """Takes functions, reward models, built-in names, and `FILE.py:FUNCTION`."""

    def __init__(self, given: Any) -> None:
        given = list(given) if isinstance(given, list | tuple) else [given]
        self.functions: dict[str, Callable[..., Any]] = {}
        self.models: dict[str, Any] = {}
        self._identities: dict[str, str] = {}
        for each in given:
            identity, function = _resolved(each)
            name = usual = identity.partition(":")[0]
            while name in self.functions:
                name = f"{usual}_{sum(n.startswith(usual) for n in self.functions) + 1}"
            self.functions[name] = function
            self._identities[name] = identity
            self.models |= {name: each} if hasattr(each, "score_replies") else {}

    @property
    def identities(self) -> list[str]:
        """What a saved run knows each by."""
        sums = {name: f":{model.fingerprint()}" for name, model in self.models.items()}
        return [identity + sums.get(name, "") for name, identity in self._identities.items()]

    def __len__(self) -> int:
        return len(self.functions)

    def __call__(
        self,
        answers: Sequence[Answered],
        state: Any = None,
        on_one_host: Callable[[Callable[[], Any]], Any] = lambda work: work(),
    ) -> Scores:
        """A function may be random or have effects, so it runs on one host. A model needs all."""
        columns, logged = [], dict[str, float]()
        for name in self.functions:
            call = _Call(name, self.functions[name], answers, state)
            try:
                values, own = call.run() if name in self.models else on_one_host(call.run)
            except InputError as error:
                raise RewardError(str(error)) from error.__cause__
            columns.append([math.nan if value is None else value for value in values])
            logged |= own
        return Scores(np.array(columns, np.float64).T, logged)

    def try_out(self, questions: Sequence[Question], tokenizer: Tokenizer) -> None:
        """On the first rows, each with its own answer or a made-up reply."""
        answers = []
        for question in questions[:_TRIED_ROWS]:
            text = built_in.text_of(question.columns.get("answer") or "It is 1.")
            shown = (
                text
                if isinstance(question.shown, str)
                else [{"role": "assistant", "content": text}]
            )
            answers += [Answered(question, shown, tokenizer.backend.encode(text).ids)] * 2
        for name in (name for name in self.functions if name not in self.models):
            _Call(name, self.functions[name], answers, None).run()


def _resolved(given: Any) -> tuple[str, Callable[..., Any]]:
    if hasattr(given, "score_replies"):
        given.require_one_output()
        return "reward_model", given.score_replies
    if isinstance(given, str) and (function := built_in.named(given)):
        return given, function
    if isinstance(given, str) and (place := functions.place_of(given)):
        return place[1], functions.load(*place)
    if callable(given) and not hasattr(given, "backbone"):
        return functions.name_of(given), given
    hint = suggest(given, built_in.NAMES) if isinstance(given, str) else ""
    raise InputError(
        f"A reward is a function, FILE.py:FUNCTION, a kerasft.TextClassifier with one output, or "
        f"one of {', '.join(built_in.NAMES)}. Received: {given!r}.{hint}"
    )


def is_reward(given: Any) -> bool:
    """As opposed to a Keras metric, or a function of `y_true` and `y_pred`."""
    if isinstance(given, str):
        return bool(built_in.named(given) or functions.place_of(given))
    if hasattr(given, "update_state") or not callable(given):
        return False
    if hasattr(given, "score_replies"):
        return True
    return bool({"completions", "completion_ids"} & inspect.signature(given).parameters.keys())


class _Call(NamedTuple):
    name: str
    function: Callable[..., Any]
    answers: Sequence[Answered]
    state: Any

    def run(self) -> tuple[list[float | None], dict[str, float]]:
        logged = collections.defaultdict[str, list[float]](list)
        arguments = self._arguments(self.answers, logged)
        try:
            found = functions.result_of(self.function(**arguments))
        except Exception as error:
            fault = f"raised {functions.described(error)}"
            raise self._refusal(self._culprit(), fault) from error
        found = found.tolist() if hasattr(found, "tolist") else found
        if not isinstance(found, Sequence) or len(found) != len(self.answers):
            given = f"{len(found)} rewards" if isinstance(found, Sequence) else repr(found)[:60]
            fault = f"gave {given} for {len(self.answers)} completions"
            raise self._refusal(None, fault, "Give a list with a number for each.")
        values = [self._checked(*pair) for pair in zip(found, self.answers, strict=True)]
        return values, {name: statistics.fmean(own) for name, own in logged.items()}

    def _arguments(self, answers: Sequence[Answered], logged: Any) -> dict[str, Any]:
        """They are copies, so that no function changes what another gets."""
        rows = [answer.question.columns for answer in answers]
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        given: dict[str, Any] = columns | {
            "prompts": [answer.question.shown for answer in answers],
            "completions": [answer.completion for answer in answers],
            "completion_ids": [list(answer.ids) for answer in answers],
        }
        given = copy.deepcopy(given) | {
            "trainer_state": self.state or SimpleNamespace(global_step=0, max_steps=1, epoch=0.0),
            "log_metric": lambda name, value: logged[name].append(float(value)),
            "log_extra": lambda column, values: None,
        }
        return self._wanted(given, columns)

    def _wanted(self, given: dict[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        for name in (p.name for p in named if p.default is p.empty and p.name not in given):
            raise InputError(
                f'The reward {self.name} takes "{name}", and {self.answers[0].question.place} has '
                f"no such column. Besides the prompt it has: {listed(columns)}. Say which it is, "
                f"as in --columns {name}=NAME."
            )
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        return given if takes_any else {p.name: given[p.name] for p in named if p.name in given}

    def _checked(self, value: Any, answer: Answered) -> float | None:
        try:
            if value is None or (not isinstance(value, str) and math.isfinite(value)):
                return None if value is None else float(value)
        except (TypeError, ValueError):
            pass
        fix = "Give a finite number, or None where it does not apply."
        raise self._refusal(answer, f"gave {repr(value)[:60]}", fix)

    def _culprit(self) -> Answered | None:
        """The first completion for which it raises, if it does for any alone."""
        for answer in self.answers:
            try:
                arguments = self._arguments([answer], collections.defaultdict(list))
                functions.result_of(self.function(**arguments))
            except Exception:
                return answer
        return None

    def _refusal(self, answer: Answered | None, fault: str, fix: str = "Correct it.") -> InputError:
        if answer is None:
            where = f"in the batch that begins with {self.answers[0].question.place}"
        else:
            reply = built_in.text_of(answer.completion)[:200]
            where = f"for {answer.question.place}, and the completion {reply!r}"
        return InputError(f"The reward {self.name} {fault}, {where}. {fix}")

"""Exact match: how often a model's greedy reply is the data's own."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kerasft.data.dataset import Dataset
from kerasft.errors import InputError

if TYPE_CHECKING:
    from kerasft.models.language_model import LanguageModel

# Room past the longest right answer, for one that is spelled in more tokens.
_SPARE_TOKENS = 16


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    answer: list[int]


def questions_in(data: Dataset) -> list[Question]:
    """Each example's last trained reply, with the very tokens that come before it in training."""
    corpus = data.corpus
    if corpus.records.table["is_text"].any():
        raise InputError(
            f"{corpus.name} holds plain text, which has no reply to match. Drop --generate."
        )
    questions = []
    for record in corpus.records.where(corpus.records.table["targets"] > 0):
        start, stop = np.flatnonzero(np.diff(record.trained, append=False))[-2:] + 1
        prompt = record.ids[:start].tolist()
        if corpus.has_two_sides:
            prompt = prompt[:-1][: data.max_length - 1] + prompt[-1:]
        questions.append(Question(prompt, record.ids[start:stop].tolist()))
    return questions


def exact_match(
    model: "LanguageModel", questions: list[Question], max_new_tokens: int | None = None
) -> tuple[float, list[str]]:
    """The share of replies that equal the answer, outer white space aside; and the replies."""
    from kerasft.models.prompts import Prompt

    assert model.tokenizer is not None
    prompts, ends = (
        [Prompt(q.prompt, model.tokenizer) for q in questions],
        model.tokenizer.end_ids(),
    )
    limit = max_new_tokens or max(len(question.answer) for question in questions) + _SPARE_TOKENS
    replies = model.generate(prompts, max_new_tokens=limit)
    answers = (p.reply(q.answer, ends) for p, q in zip(prompts, questions, strict=True))
    right = sum(a.strip() == str(b).strip() for a, b in zip(replies, answers, strict=True))
    return right / len(questions), replies

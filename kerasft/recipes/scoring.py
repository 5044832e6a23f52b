"""Exact match: how often a model's greedy reply is the data's own."""

from typing import TYPE_CHECKING, Any

from kerasft._internal.errors import InputError
from kerasft.data.dataset import Dataset
from kerasft.data.prompts import Exchange, exchanges
from kerasft.recipes.replies import KEYS

if TYPE_CHECKING:
    from kerasft.tasks.language_model import LanguageModel

# Room past the longest right answer, for one that is spelled in more tokens.
_SPARE_TOKENS = 16


def questions_in(data: Dataset) -> list[Exchange]:
    if data.corpus.kind in ("prompts", "classes"):
        raise InputError(
            f"{data.corpus.name} is read as {data.corpus.layout}, with no replies to match. Drop "
            "--generate and --output; `kerasft predict` prints what the model gives."
        )
    return exchanges(data, "Drop --generate and --output.")


def exact_match(
    model: "LanguageModel", questions: list[Exchange], max_new_tokens: int | None = None
) -> tuple[float, list[str]]:
    """The share of replies that equal the answer; and the replies."""
    lines = answers(model, questions, max_new_tokens)
    return sum(x["exact_match"] for x in lines) / len(lines), [x["reply"] for x in lines]


def answers(
    model: "LanguageModel", questions: list[Exchange], max_new_tokens: int | None = None
) -> list[dict[str, Any]]:
    """Each prompt with its two replies, and whether they are equal, outer white space aside."""
    from kerasft.generation.prompts import Prompt
    from kerasft.generation.sampling import Stops

    assert model.tokenizer is not None
    prompts = [Prompt(q.prompt, model.tokenizer) for q in questions]
    ends = Stops(model.tokenizer.end_ids())
    limit = max_new_tokens or max(len(question.reply) for question in questions) + _SPARE_TOKENS
    replies = model.generate(prompts, max_new_tokens=limit)
    lines = []
    for prompt, question, reply in zip(prompts, questions, replies, strict=True):
        text = model.tokenizer.decode(prompt.ids)
        expected = str(prompt.reply(question.reply, ends))
        line = text, expected, reply, reply.strip() == expected.strip()
        lines.append(dict(zip(KEYS, line, strict=True)))
    return lines

"""A decoder's family as transformers' `...ForSequenceClassification` has it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kerasft.families.family import Family

ENDING = "ForSequenceClassification"
# The head's module, and its one tensor.
SCORE = "score"
SCORES = f"{SCORE}.weight"
# These are at the top of a multimodal config.
FIELDS = ("architectures", "id2label", "label2id", "num_labels", "problem_type")


def is_classifier(config: Mapping[str, Any]) -> bool:
    names = config.get("architectures")
    return isinstance(names, list) and any(str(name).endswith(ENDING) for name in names)


def as_classifier(family: Family) -> Family:
    """It has no table for logits, as a model with a tied head has none."""
    if family.task != "CausalLM":
        return family
    stem = re.sub("(ForCausalLM|LMHeadModel)$", "", family.architecture)
    return replace(
        family,
        architecture=stem + "Text" * family.model_type.endswith("_text") + ENDING,
        read=lambda config: replace(family.read(config), tied_head=True),
        task="TextClassifier",
    )

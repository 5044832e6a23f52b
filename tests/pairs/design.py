"""The features, the pairs that are refused, and seeded runs that hold all the other pairs."""

import itertools
import random

from kerasft.families import ENCODER_DECODERS, FAMILIES
from tests.family_configs import CONFIGS

_LORA = "--lora-r=2"
# Each feature's choices, with the words that ask for them.
OBJECTIVES = {"sft": "sft", "pretrain": "pretrain", "scratch": "pretrain --from-scratch"}
OBJECTIVES |= {name: f"dpo --loss-type={name}" for name in ("dpo", "ipo", "orpo", "simpo", "kto")}
QUANTIZATIONS = {"floats": "", "int8": "--load-in-8bit", "nf4": "--load-in-4bit"}
QUANTIZATIONS["all_in_8bit"] = "--train-in-8bit"
ADAPTERS = {
    "no_adapter": "",
    "lora": _LORA,
    "dora": f"{_LORA} --use-dora",
    "rslora": f"{_LORA} --use-rslora",
    "token_rows": f"{_LORA} --trainable-token-indices=5,6",
}
AXES = ("data", "fsdp", "tensor", "sequence")
FEATURES = (
    sorted(FAMILIES | ENCODER_DECODERS),
    [*OBJECTIVES],
    [*QUANTIZATIONS],
    [*ADAPTERS],
    AXES,
    ("unbroken", "resumed"),
)

# Choices that cannot go together, and a part of the reason that is given.
_T5 = [*ENCODER_DECODERS]
_MIXTURES = [name for name, family in FAMILIES.items() if family.spec(CONFIGS[name]).mixture]
_REFUSALS = [
    (_T5, [*OBJECTIVES][1:], "encoder-decoder.*Use `kerasft sft`"),
    (_T5, ["token_rows"], "PEFT"),
    (_T5, ["sequence"], "sequence.*encoder-decoder"),
    (_MIXTURES, ["dora", "rslora"], "experts"),
    (["scratch"], ["int8", "nf4"], "Quantized weights cannot learn"),
    (["scratch"], [*ADAPTERS][1:], "random weights frozen"),
    (["all_in_8bit"], [*ADAPTERS][1:], "trains all the weights"),
]
REFUSED = {pair: why for *sides, why in _REFUSALS for pair in itertools.product(*sides)}


def pairs_in(row):
    return set(itertools.combinations(row, 2))


def every_pair():
    features = itertools.combinations(FEATURES, 2)
    return [pair for two in features for pair in itertools.product(*two)]


def rows_with(pair):
    return itertools.product(*([c for c in each if c in pair] or each for each in FEATURES))


def runs(seed=0):
    """For each pair that is still open, takes the run that has the most open pairs."""
    draw, rows = random.Random(seed), []
    open_pairs = set(every_pair()) - REFUSED.keys()
    for pair in every_pair():
        if pair in open_pairs:
            allowed = [row for row in rows_with(pair) if not pairs_in(row) & REFUSED.keys()]
            draw.shuffle(allowed)
            rows.append(max(allowed, key=lambda row: len(pairs_in(row) & open_pairs)))
            open_pairs -= pairs_in(rows[-1])
    return rows


def sample(rows):
    """A few of the runs, with each choice but the families and losses that are much alike."""
    wanted = {"gpt2", "mixtral", "t5", "scratch", "dpo", "kto", *itertools.chain(*FEATURES[2:])}
    chosen = []
    while wanted:
        chosen.append(max(rows, key=lambda row: len(wanted & set(row))))
        wanted -= set(chosen[-1])
    return chosen

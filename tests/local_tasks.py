"""A task of each kind for lm-eval, on generated rows."""

import random

import yaml

from tests import tiny

_KINDS = {
    "choosing": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}} and",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "finishing": {
        "output_type": "loglikelihood",
        "doc_to_text": "question",
        "doc_to_target": "{{choices[0]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "reading": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "num_fewshot": 0,
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["e", " s"], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}, {"metric": "chrf"}],
    },
}
NAMES = list(_KINDS)


def write(folder, count=12):
    """Gives the tasks' files, by name."""
    draw = random.Random(0)
    rows = [
        {
            "question": tiny.sentence(draw, 30),
            "choices": [tiny.sentence(draw, 4) for _ in range(4)],
            "label": draw.randrange(4),
            "text": tiny.sentence(draw, 150),
        }
        for _ in range(count)
    ]
    folder.mkdir(exist_ok=True)
    data = {"data_files": {"test": str(tiny.write_rows(folder / "rows.jsonl", rows))}}
    common = {"dataset_path": "json", "dataset_kwargs": data | {"cache_dir": str(folder / "cache")}}
    for name, own in _KINDS.items():
        task = {"task": name, "test_split": "test", "fewshot_split": "test"} | common | own
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return {name: str(folder / f"{name}.yaml") for name in _KINDS}

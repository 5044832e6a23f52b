"""Times lm-eval's tasks in kerasft and in its own transformers backend, and compares the scores.

The tasks are local, and made from GSM8K. Each run is a whole command, in a process of its own.
Usage: python -m benchmarks.harness --data gsm8k_train.jsonl
"""

import argparse
import json
import os
import random
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.preparing import measure

# Each with its number of rows.
TASKS = {
    "choices": (
        120,
        {
            "output_type": "multiple_choice",
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "doc_to_choice": "choices",
            "doc_to_target": "label",
            "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
        },
    ),
    "perplexity": (
        100,
        {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "{{question}}\n{{answer}}",
            "metric_list": [{"metric": "word_perplexity"}],
        },
    ),
    "generation": (
        64,
        {
            "output_type": "generate_until",
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "doc_to_target": "answer",
            "generation_kwargs": {"until": ["Question:", "\n\n"], "max_gen_toks": 96},
            "metric_list": [{"metric": "chrf"}],
        },
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--batch-sizes", nargs="*", default=["1", "16"], help="the peer's")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"KERASFT_CACHE": f"{scratch}/kerasft", "HF_DATASETS_OFFLINE": "1"}
        os.environ["HF_DATASETS_CACHE"] = f"{scratch}/datasets"
        for name in arguments.tasks:
            task = write(Path(scratch), name, arguments.data)
            ours = [sys.executable, "-m", "kerasft", "evaluate", "--model", arguments.model]
            seconds, printed = measure(f"{name}, kerasft", [*ours, "--tasks", task, "--json"])
            print(f"  {printed.strip()}")
            for size in arguments.batch_sizes:
                peer = [sys.executable, "-m", "lm_eval", "run", "--model=hf", "--device=cpu"]
                peer += [f"--model_args=pretrained={arguments.model},dtype=float32"]
                peer += ["--tasks", task, "--batch_size", size, "--output_path"]
                folder = Path(scratch, f"{name}-{size}")
                theirs = measure(f"{name}, transformers at batch {size}", [*peer, str(folder)])[0]
                scores = json.loads(next(folder.rglob("*.json")).read_text())["results"][name]
                print(f"  {scores}\n  kerasft takes {seconds / theirs:.2f} of its time.")


def write(folder: Path, name: str, data: Path) -> str:
    """A question's choices are the last steps of its own solution and of three others."""
    (count, task), draw = TASKS[name], random.Random(0)
    with data.open() as file:
        rows = [json.loads(next(file)) for _ in range(count)]
    ends = [row["answer"].split("\n")[-2].split("<<")[0] for row in rows]
    for row, own in zip(rows, ends, strict=True):
        row["choices"], row["label"] = draw.sample(ends, 4), draw.randrange(4)
        row["choices"][row["label"]] = own
    (lines := folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(lines)}}}
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump({"task": name, "test_split": "test"} | source | task))
    return str(path)


if __name__ == "__main__":
    main()

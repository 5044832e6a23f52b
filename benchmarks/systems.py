"""One epoch of float32 LoRA (rank 16, all projections) in one system. `sft.py` runs this."""

import json
import sys
import time
from pathlib import Path
from typing import Any

_TUNED = {"gradient_checkpointing": False, "per_device_train_batch_size": 1}
# TRL's settings. All but the defaults use transformers' plain loss, which is faster on a CPU.
PEERS: dict[str, dict[str, Any]] = {
    "trl-defaults": {},
    "trl-packed": _TUNED | {"packing": True},
    "trl-one-example": _TUNED,
}
OURS = {"kerasft": [], "kerasft-int8": ["--load-in-8bit"], "kerasft-nf4": ["--load-in-4bit"]}
SYSTEMS = (*OURS, *PEERS)
Steps = list[tuple[float, int]]


def run_kerasft(name: str, job: dict[str, Any], folder: Path) -> Steps:
    from kerasft.cli import main

    flags = [f"--{key}={job[key]}" for key in ("model", "data", "max_length", "batch_size")]
    if main(
        [
            "sft",
            *flags,
            *OURS[name],
            "--lora-r=16",
            "--epochs=1",
            "--samples=0",
            f"--output-dir={folder / 'run'}",
        ]
    ):
        sys.exit(1)
    log = folder / "run" / "metrics.jsonl"
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    # The log was last written as the last step ended.
    began = log.stat().st_mtime - lines[-1]["elapsed_seconds"]
    return [(began + line["elapsed_seconds"], line["num_tokens"]) for line in lines]


def run_trl(name: str, job: dict[str, Any], folder: Path) -> Steps:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    steps: Steps = []

    class Trainer(trl.SFTTrainer):
        tokens = 0

        def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            mask = inputs.get("attention_mask")
            self.tokens += inputs["input_ids"].numel() if mask is None else int(mask.sum())
            if name == "trl-defaults":
                return super().compute_loss(model, inputs, *args, **kwargs)
            inputs["use_cache"] = False
            return transformers.Trainer.compute_loss(self, model, inputs, *args, **kwargs)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            steps.append((time.time(), trainer.tokens))

    rows = [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["completion"]}],
        }
        for row in map(json.loads, Path(job["data"]).read_text().splitlines())
    ]
    options = {"use_cpu": not torch.cuda.is_available(), "bf16": False, "num_train_epochs": 1}
    trainer = Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32),
        trl.SFTConfig(str(folder / "run"), report_to="none", **options, **PEERS[name]),
        train_dataset=datasets.Dataset.from_list(rows),
        # The class that reads tokenizer.json as it stands, so that the ids are the same.
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(job["model"]),
        peft_config=peft.LoraConfig(
            task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"
        ),
        callbacks=[Clock()],
    )
    trainer.train()
    return steps


if __name__ == "__main__":
    system, job, folder = sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3])
    steps = (run_kerasft if system in OURS else run_trl)(system, job, folder)
    (folder / "steps.json").write_text(json.dumps(steps))

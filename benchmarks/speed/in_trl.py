"""The training jobs in TRL. Its steps hold as many examples as kerasft's do on average."""

import time
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl

from benchmarks.speed import in_torch
from benchmarks.speed.results import Result
from benchmarks.speed.rows import trained_rows, varied_words


def _options(job: dict[str, Any]) -> dict[str, Any]:
    options = {"use_cpu": True, "bf16": False, "num_train_epochs": 1, "report_to": "none"}
    schedule = {"learning_rate": job["rate"], "lr_scheduler_type": "constant"}
    return options | schedule | {"save_strategy": "no"}


def train(job: dict[str, Any], folder: Path, defaults: bool = False, pack: bool = False) -> Result:
    is_dpo, rows = job["command"] == "dpo", trained_rows(job)

    class Trainer(trl.DPOTrainer if is_dpo else trl.SFTTrainer):
        tokens = 0

        def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            mask = inputs.get("attention_mask")
            self.tokens += inputs["input_ids"].numel() if mask is None else int(mask.sum())
            if defaults or is_dpo:
                return super().compute_loss(model, inputs, *args, **kwargs)
            # transformers' plain loss is faster on a CPU.
            inputs["use_cache"] = False
            return transformers.Trainer.compute_loss(self, model, inputs, *args, **kwargs)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            result.steps.append((time.time(), trainer.tokens))

    options = _options(job)
    if is_dpo:
        options["max_length"] = None
    if not defaults:
        steps = job["batch_size"] if pack else round(len(rows) / len(job["steps"]))
        options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": steps}
        options |= {"gradient_checkpointing": False}
    if pack:
        options |= {"packing": True, "max_length": job["max_length"]}
    model, tokenizer = in_torch.load(job)
    trainer = Trainer(
        model,
        args=(trl.DPOConfig if is_dpo else trl.SFTConfig)(str(folder / "run"), **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=in_torch.lora() if job["lora"] else None,
        callbacks=[Clock()],
    )
    result = Result(ready=time.time())
    trainer.train()
    trainer.model.save_pretrained(folder / "model")
    return result


def reinforce(job: dict[str, Any], folder: Path, micro_batch: int = 8) -> Result:
    result, completions = Result(), job["batch_size"] * job["settings"]["num_generations"]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *more: Any, **kwargs: Any) -> None:
            result.steps.append((time.time(), state.global_step * completions))

    options = _options(job) | job["settings"]
    options |= {"gradient_checkpointing": False, "shuffle_dataset": False}
    options["per_device_train_batch_size"] = micro_batch
    options["gradient_accumulation_steps"] = completions // micro_batch
    model, tokenizer = in_torch.load(job)
    trl.GRPOTrainer(
        model,
        varied_words,
        args=trl.GRPOConfig(str(folder / "run"), **options),
        train_dataset=datasets.Dataset.from_list(job["rows"]),
        processing_class=tokenizer,
        peft_config=in_torch.lora(),
        callbacks=[Clock()],
    ).train()
    return result

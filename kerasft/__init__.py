"""Fine-tune language models with Keras 3 on JAX, through plain `model.fit()`.

Example:
    model = kerasft.CausalLM.from_preset("hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    model.enable_lora(rank=16)
    model.compile(optimizer=keras.optimizers.AdamW(2e-4))
    model.fit(kerasft.load_dataset("chats.jsonl", model.tokenizer))
"""

import importlib
from typing import TYPE_CHECKING, Any

from kerasft._internal import backend
from kerasft._internal.errors import DivergedError, InputError, OutOfMemoryError
from kerasft._internal.version import __version__ as __version__

if TYPE_CHECKING:
    from kerasft import callbacks, formats, layers, losses, optimizers
    from kerasft.data.batch import Batch
    from kerasft.data.batch_source import BatchSource
    from kerasft.data.labelled import load_labelled
    from kerasft.data.loading import load_dataset
    from kerasft.data.prompts import load_prompts
    from kerasft.distribution.mesh import distribute
    from kerasft.families.custom import register_family
    from kerasft.harness.evaluation import evaluate_tasks
    from kerasft.tasks.causal_lm import CausalLM
    from kerasft.tasks.seq2seq_lm import Seq2SeqLM
    from kerasft.tasks.task import Task
    from kerasft.tasks.text_classifier import TextClassifier

__all__ = [
    "Batch",
    "BatchSource",
    "CausalLM",
    "DivergedError",
    "InputError",
    "OutOfMemoryError",
    "Seq2SeqLM",
    "Task",
    "TextClassifier",
    "callbacks",
    "distribute",
    "evaluate_tasks",
    "formats",
    "layers",
    "load_dataset",
    "load_labelled",
    "load_prompts",
    "losses",
    "optimizers",
    "register_family",
]

# Imported on first use, so that `kerasft --help` and `kerasft inspect` do not wait for JAX.
_HOMES = {
    "Batch": "data.batch",
    "BatchSource": "data.batch_source",
    "Task": "tasks.task",
    "CausalLM": "tasks.causal_lm",
    "Seq2SeqLM": "tasks.seq2seq_lm",
    "TextClassifier": "tasks.text_classifier",
    "distribute": "distribution.mesh",
    "evaluate_tasks": "harness.evaluation",
    "load_dataset": "data.loading",
    "load_labelled": "data.labelled",
    "load_prompts": "data.prompts",
    "register_family": "families.custom",
}

backend.select_jax()
backend.use_most_of_a_gpu()
_TASKS = (name for name, home in _HOMES.items() if home.startswith("tasks."))
backend.register_with_keras({f"kerasft>{name}": name for name in _TASKS})


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'kerasft' has no attribute {name!r}")
    if not name.startswith(("load_", "register_")):
        backend.require_jax()
    module = importlib.import_module(f"kerasft.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

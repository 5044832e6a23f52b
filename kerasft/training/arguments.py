"""Checks what a model's methods are given, for what Keras would ignore or get wrong here."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasft._internal.errors import InputError, require_at_least
from kerasft._internal.notices import notify, warn
from kerasft.backbones import inputs
from kerasft.data.batch_source import BatchSource
from kerasft.data.class_labels import SINGLE
from kerasft.data.dataset import Dataset
from kerasft.data.streaming.stream import Stream
from kerasft.distribution import hosts
from kerasft.families.spec import Spec
from kerasft.modeling.heads import LanguageModelHead
from kerasft.modeling.lora import Lora
from kerasft.objectives.objective import Objective
from kerasft.optimizers import base, blocks
from kerasft.training.step import Step

_OWN_LOSS = (
    "Subclass kerasft.losses.TokenLoss and define per_token(log_probability), or PairLoss and "
    "per_pair(chosen, rejected), and give that to compile(loss=...)."
)
_NEVER_CALLED = {
    **dict.fromkeys(("compute_loss", "stateless_compute_loss"), _OWN_LOSS),
    "compute_loss_and_updates": _OWN_LOSS,
    "compute_metrics": "Give Keras metrics or reward functions to compile(metrics=...).",
    "call": f"Wrap the model to change its outputs. To change what it learns: {_OWN_LOSS}",
}
_LOADED = {
    "prompts": "prompts from kerasft.load_prompts",
    "classes": "labelled texts from kerasft.load_labelled",
}


def check_compile(options: Mapping[str, Any]) -> None:
    if options.get("loss_weights"):
        raise InputError("compile takes no loss_weights, since a model has one loss. Drop them.")
    if (steps := options.get("steps_per_execution", 1)) != 1:
        raise InputError(
            f"steps_per_execution must be 1, so that each step can be checked. Received: {steps}."
        )


def checked_optimizer(given: Any) -> keras.optimizers.Optimizer | None:
    try:
        optimizer = keras.optimizers.get(given)
    except ValueError as error:
        if isinstance(given, dict):  # A config, of which Keras names the wrong setting.
            raise
        raise InputError(
            "optimizer must be a Keras optimizer, such as keras.optimizers.AdamW(2e-4) or one of "
            f"kerasft.optimizers. Received: {given!r}."
        ) from error
    if getattr(optimizer, "gradient_accumulation_steps", None):
        raise InputError(
            "The optimizer's gradient_accumulation_steps would average averages, which "
            "overweights short replies. Give it to kerasft.load_dataset instead."
        )
    if isinstance(optimizer, keras.optimizers.Adafactor):
        warn("Keras's Adafactor keeps a value for every weight. Use kerasft.optimizers.Adafactor.")
    if optimizer is not None and not hasattr(optimizer, "learning_rate"):
        raise InputError(
            f"{type(optimizer).__name__} has no one learning rate, which each step needs. Use a "
            "single optimizer."
        )
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or getattr(
        optimizer, "loss_scale_factor", None
    ):
        raise InputError(
            "The optimizer scales the loss, which only float16 needs, and there kerasft scales it "
            "itself. Pass an optimizer without loss scaling."
        )
    if optimizer is not None:
        blocks.treat_apart(optimizer)
    return optimizer


def check_for_8_bits(optimizer: keras.optimizers.Optimizer) -> None:
    if not isinstance(optimizer, base.Optimizer):
        raise InputError(
            f"{type(optimizer).__name__} cannot update weights that are held in 8 bits. Use "
            "kerasft.optimizers.AdamW8bit, or Lion, Adafactor or Muon from there."
        )
    for name in "clipnorm", "clipvalue", "use_ema":
        if getattr(optimizer, name):
            raise InputError(
                f"The optimizer's {name} needs floats, and this model trains in 8 bits. Drop it. "
                "global_clipnorm works."
            )


def check_overrides(model: keras.Model) -> None:
    """The step runs the backbone and the objective, and never calls these."""
    for name, fix in _NEVER_CALLED.items():
        owner = next((kind for kind in type(model).__mro__ if name in vars(kind)), keras.Model)
        if name in vars(model) or owner.__module__.partition(".")[0] not in ("keras", "kerasft"):
            raise InputError(
                f"{type(model).__name__} overrides {name}, which fit and evaluate would never "
                f"call, because the logits are never held whole. {fix}"
            )


def objective(loss: Any, default: Objective) -> Objective:
    if isinstance(loss, Objective):
        return loss
    # What KerasNLP's examples pass means the same.
    is_sparse = isinstance(loss, keras.losses.SparseCategoricalCrossentropy)
    config = loss.get_config() if is_sparse else {}
    is_same = config.get("from_logits") and config["ignore_class"] is None
    if loss in (None, "auto") or (is_same and getattr(default, "problem_type", SINGLE) == SINGLE):
        return default
    raise InputError(
        "loss must be one of kerasft.losses, or left out for the model's usual one. "
        f"Received: {loss!r}."
    )


def check_step(step: Step) -> None:
    spec, loss, name = step.backbone.spec, step.objective, type(step.objective).__name__
    spec.require_router(step.options.router_aux_loss_coef)
    if loss.kind != "demos":
        spec.require("preferences", name, "Leave out the loss.")
    if loss.needs_logits and not isinstance(step.head, LanguageModelHead):
        raise InputError(
            f"{name} takes a language model's logits, and this model's head is a "
            f"{type(step.head).__name__}. Give compile a kerasft.losses.Objective for its outputs."
        )
    require_at_least("neftune_noise_alpha", step.options.neftune_noise_alpha, 0)
    if step.options.neftune_noise_alpha and not loss.applies_dropout:
        raise InputError(
            f"NEFTune's noise would hide the difference that {name} measures. "
            "Drop neftune_noise_alpha."
        )


def refuse_batch_source(x: Any, method: str) -> None:
    if isinstance(x, Stream) or (isinstance(x, BatchSource) and not isinstance(x, Dataset)):
        raise InputError(
            f"Only fit trains on a {type(x).__name__}. Give {method} arrays, or a dataset from "
            f"kerasft.load_dataset{' that is not streamed' * isinstance(x, Stream)}."
        )


def check_data(x: Any, loss: Objective) -> None:
    if isinstance(x, Dataset):
        if not loss.takes(x.corpus.kind):
            x.corpus.require(loss.kind)
    elif loss.kind != "demos":
        wanted = _LOADED.get(loss.kind, "preferences from kerasft.load_dataset")
        raise InputError(
            f"{type(loss).__name__} needs {wanted}, given to fit or evaluate. "
            f"Received: {type(x).__name__}."
        )


def say_what_is_not_applied(spec: Spec, lora: Lora | None, loss: Objective) -> None:
    if not loss.applies_dropout and (spec.has_dropout or (lora and lora.dropout)):
        notify("No dropout is applied under a loss on preferences or rewards.")


def checked_callbacks(callbacks: Any) -> list[keras.callbacks.Callback]:
    given = keras.tree.flatten(callbacks or [])
    if names := [each.__name__ for each in given if isinstance(each, type)]:
        raise InputError(f"callbacks holds the class {names[0]}. Make one, as in {names[0]}(...).")
    return given


def check_fit_on_dataset(**options: Any) -> None:
    """Keras would ignore these, since a dataset decides them."""
    homes = {
        "y": "The dataset holds its targets.",
        "sample_weight": "The dataset holds its weights.",
        "class_weight": "The dataset holds its weights.",
        "batch_size": "Give it to load_dataset.",
        "validation_batch_size": "Give batch_size to load_dataset.",
        "validation_split": "Use train, held_out = data.split(fraction).",
    }
    for name, fix in homes.items():
        value = options.get(name)
        if value is not None and not (isinstance(value, float) and value == 0):
            raise InputError(f"fit takes no {name} with a kerasft dataset. {fix}")
    if options.get("shuffle") is False:
        notify("fit's shuffle does not apply: the order is set by load_dataset(shuffle=...).")


def checked_parts(x: Any, y: Any, weights: Any, spec: Spec) -> tuple[Any, Any, Any]:
    """`x`, `y` and `sample_weight`, with arrays for nested lists."""
    x = checked_data(x, spec)
    if inputs.holds_text(y):
        raise InputError(
            "y must be token ids. Give prompts and their replies to kerasft.load_dataset, as "
            '[{"prompt": ..., "completion": ...}].'
        )
    if y is None and weights is not None and not isinstance(x, Dataset):
        # Keras would drop weights that have no targets. The tokens are their own labels.
        y = x.get(f"{spec.input_prefixes[-1]}token_ids") if isinstance(x, dict) else x
    try:
        y, weights = (np.asarray(each) if isinstance(each, list) else each for each in (y, weights))
    except ValueError:
        raise InputError(
            "The rows of y and of sample_weight must be of one length. Pad y with -100."
        ) from None
    return x, y, weights


def checked_data(x: Any, spec: Spec) -> Any:
    if not isinstance(x, Dataset):
        return x if isinstance(x, BatchSource) else inputs.checked(x, spec)
    if x.corpus.kind != "prompts" and bool(x.encoder_length) != bool(spec.encoder):
        raise InputError(
            f"{x.corpus.name} was loaded for another kind of model. Load it again with this "
            "model's own tokenizer."
        )
    spec.require_token(x.largest_id)
    spec.require_length(x.longest_example)
    if x.longest_example > spec.context_length:
        warn(
            f"The longest example has {x.longest_example:,} tokens, more than the "
            f"{spec.context_length:,} that the model was made for."
        )
    hosts.require_same({"the data's fingerprint": hosts.several() and x.fingerprint})
    return x

"""From flags and a config file to settings that have been checked, alone and together."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kerasft._internal.errors import InputError
from kerasft.formats import run_files
from kerasft.recipes import inheriting, other_names
from kerasft.recipes.settings import (
    FIELDS,
    HOLDING_OUT,
    LENGTHS,
    LORA_OPTIONS,
    OF_LOSSES,
    OWN_SETTINGS,
    QUANTIZING,
    Settings,
    flag,
)

# Two ways to say one thing. A flag for either replaces the config's other.
_ALTERNATIVES = (LENGTHS, HOLDING_OUT, (*QUANTIZING, "train_in_8bit"))


def read_settings(flags: Mapping[str, Any], config: str | None = None) -> Settings:
    """Flags win over the config file."""
    given = parse(flags)
    stored = read_config(config, given)
    for group in _ALTERNATIVES:
        if given.keys() & group:
            stored = {name: value for name, value in stored.items() if name not in group}
    settings = Settings(**stored | given)
    _check_together(settings)
    return settings


def read_config(path: str | None, given: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """With the flags that are `given`, it leaves out what a run.yaml does not hand on to them."""
    if not path:
        return {}
    file = Path(path).expanduser()
    content = run_files.read(file)
    return parse(inheriting.inherited(content, given, file) if given else content, f"{path}: ")


def parse(raw: Mapping[Any, Any], where: str = "") -> dict[str, Any]:
    parsed = {}
    for key, value in raw.items():
        name = str(key).replace("-", "_")
        if name == run_files.RECORD:
            continue
        if name.removeprefix("no_") in FIELDS.keys() - {name} and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        if name not in FIELDS:
            hint = other_names.hint(name, FIELDS) or " `kerasft sft --help` lists them."
            raise InputError(f"{where}{key} is not a setting.{hint}")
        if value is not None:
            parsed[name] = FIELDS[name].checked(value, f"{where}{key}" if where else flag(name))
    return parsed


def _check_together(settings: Settings) -> None:
    """Refuses a setting that would have no effect."""
    for name in ("eval_data", "eval_split"):
        if getattr(settings, name) and settings.eval_fraction:
            raise InputError(f"Give {flag(name)} or --eval-fraction, not both.")
    if settings.base_model and not settings.model:
        raise InputError(
            "--base-model (base_model) only says where the base of an adapter is. Give the model "
            "to load as --model (model)."
        )
    by_hand = [settings.coordinator, settings.num_processes, settings.process_id]
    if by_hand.count(None) not in (0, 3) or (settings.distributed and settings.coordinator):
        raise InputError(
            "Give either --distributed, or all of --coordinator, --num-processes and --process-id."
        )
    if (settings.process_id or 0) >= (settings.num_processes or 1):
        raise InputError(
            f"--process-id must be from 0 to {(settings.num_processes or 1) - 1}. "
            f"Received: {settings.process_id}."
        )
    if settings.load_in_8bit and settings.load_in_4bit:
        raise InputError("Give --load-in-8bit or --load-in-4bit, not both.")
    if settings.max_tokens and (settings.max_steps or settings.epochs):
        raise InputError("Give --max-tokens in place of --epochs and --max-steps, not beside them.")
    if settings.from_scratch and (settings.load_in_8bit or settings.load_in_4bit):
        raise InputError(
            "Quantized weights cannot learn, and from scratch they all must. To save memory, give "
            "--train-in-8bit instead."
        )
    for name in ("lora_r", *QUANTIZING):
        if settings.train_in_8bit and getattr(settings, name):
            raise InputError(
                f"--train-in-8bit trains all the weights, and {flag(name)} an adapter on frozen "
                "ones. Give one of them."
            )
    if settings.streaming and settings.eval_fraction:
        raise InputError(
            "A stream cannot be split by --eval-fraction. Give --eval-data or --eval-split."
        )
    if settings.streaming and settings.epochs:
        raise InputError(
            "A stream has no known length. Give --max-steps or --max-tokens, not --epochs."
        )
    if settings.from_scratch and settings.lora_r:
        raise InputError("An adapter would leave random weights frozen. Drop --lora-r.")
    if settings.from_scratch and settings.frozen_blocks:
        raise InputError("--frozen-blocks would leave random weights frozen. Drop it.")
    adapts = settings.lora_r or settings.load_in_8bit or settings.load_in_4bit
    needs: list[tuple[str, str, object]] = [(name, "--lora-r", adapts) for name in LORA_OPTIONS]
    holds_out = any(getattr(settings, name) for name in HOLDING_OUT)
    needs += [
        ("eval_steps", "--eval-data or --eval-fraction", holds_out),
        ("early_stopping_patience", "--eval-data or --eval-fraction", holds_out),
        ("metric", "--eval-data or --eval-fraction", holds_out or not settings.output_dir),
        ("metric_for_best_model", "--eval-data or --eval-fraction", holds_out),
        ("hub_checkpoints", "--push-to-hub", settings.push_to_hub),
        ("sample_steps", "--samples of 1 or more", settings.samples),
        ("learning_rate_end", "a --scheduler that decays", settings.scheduler != "constant"),
    ]
    for name, other, present in needs:
        if getattr(settings, name) and not present:
            raise InputError(f"{flag(name)} has no effect without {other}. Add that, or drop it.")


def command_for(settings: Settings, config: str | None) -> str:
    """That of the run whose config this is, or else the first that has all these settings."""
    record = config and run_files.read(Path(config).expanduser()).get(run_files.RECORD)
    given = {name for name in OF_LOSSES if getattr(settings, name) is not None}
    given |= {"reward"} if settings.loss_type in ("dapo", "grpo", "dr_grpo", "rloo") else set()
    fitting = [command for command, own in OWN_SETTINGS.items() if given <= set(own)]
    if not fitting:
        raise InputError(f"No one command has {' and '.join(map(flag, sorted(given)))}. Drop some.")
    return str(record["command"]) if record and record.get("command") in fitting else fitting[0]

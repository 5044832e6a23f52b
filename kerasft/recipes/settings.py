"""Every setting of a run. Flags, config files and the help text all come from this one table."""

from dataclasses import dataclass
from typing import Any, Literal

from kerasft._internal import defaults
from kerasft.recipes.values import (
    Address,
    Amount,
    Columns,
    Count,
    Duration,
    Fraction,
    JsonObject,
    Length,
    Loggers,
    Mesh,
    Names,
    NonNegative,
    Numbers,
    Positive,
    Rate,
    Share,
    Size,
    Smoothing,
    Sources,
    Switch,
    Text,
    Texts,
    TokenIds,
    Weights,
    Whole,
    setting,
    settings_of,
)


# fmt: off
@dataclass(frozen=True)
class Settings:
    """`None` is off, or chosen from the data and the model. `read_settings` checks each value."""

    model: str = setting(
        "required", Text, "M", "a hub name; a run; or a transformers, PEFT, KerasNLP or T5X folder",
        "")
    data: str | list[str] = setting(
        "required", Sources, "D", "files, globs, folders, hub data sets or tfds://name", "")
    output_dir: str = setting(
        "required", Text, "FOLDER", "where the results go", "")

    split: str | None = setting(
        "data", Text, "NAME", "which split or sheet of --data to read (default: train)")
    streaming: bool | None = setting(
        "data", Switch, "", "read shards as they are needed, from the hub or a bucket too; takes "
        "--max-steps or --max-tokens")
    data_weights: list[float] | None = setting(
        "data", Weights, "W", "each source's share of the examples (default: its size)")
    eval_data: str | list[str] | None = setting(
        "data", Sources, "D", "held-out examples")
    eval_split: str | None = setting(
        "data", Text, "NAME", "hold out this split of --eval-data, or else of --data")
    eval_fraction: float | None = setting(
        "data", Fraction, "F", "hold out this share of --data instead")
    columns: dict[str, str] | None = setting(
        "data", Columns, "A=B", "other column names, as in prompt=act,completion=prompt")
    encoding: str | None = setting(
        "data", Text, "NAME", "of files with no byte order mark, as in cp1252 (default: utf-8)")
    header: bool = setting(
        "data", Switch, "", "a table begins with its columns' names; if not, they are 1, 2", True)
    chat_template: str | None = setting(
        "data", Text, "FILE", "a Jinja template in place of the model's; or default, or none")
    image_processor: dict[str, object] | None = setting(
        "data", JsonObject, "JSON", """picture settings, as in '{"max_pixels": 262144}'""")
    add_tokens: list[str] | None = setting(
        "data", Texts, "TOKEN", "markers to make tokens of, and to train under LoRA too")
    max_length: int | None = setting(
        "data", Length, "N", "the most tokens in a row; cuts longer chats (default: none is cut)")
    packing: bool = setting(
        "data", Switch, "", "put several examples in a row; they never see each other", True)
    share_prefixes: bool = setting(
        "data", Switch, "", "compute a prefix that examples share once; the same is learned", True)
    shuffle: bool = setting(
        "data", Switch, "", "take a new order in each epoch", True)
    skip_bad_rows: bool = setting(
        "data", Switch, "", "count the rows that cannot be used, and go on", False)

    epochs: float | None = setting(
        "steps", Positive, "N", "passes over the data (default: from its size)")
    max_steps: int | None = setting(
        "steps", Count, "N", "optimizer updates, in place of --epochs")
    max_tokens: int | None = setting(
        "steps", Amount, "N", "or as many steps as hold this many tokens, as in 500M")
    batch_size: int | None = setting(
        "steps", Count, "N", "rows per micro-batch over all devices; for grpo, prompts (default: "
        "from the data)")
    gradient_accumulation_steps: int = setting(
        "steps", Count, "N", "micro-batches per update", 1)
    seed: int = setting(
        "steps", Whole, "N", "decides the order, the split, dropout and LoRA's start", 0)

    optimizer: str = setting(
        "optimizer", Literal["adamw", "adamw_8bit", "lion", "adafactor", "muon"], "NAME",
        "adamw, adamw_8bit, lion, adafactor or muon", defaults.OPTIMIZER)
    learning_rate: float | None = setting(
        "optimizer", Positive, "RATE", "the peak rate (default: by the command; it is printed)")
    learning_rate_end: float = setting(
        "optimizer", NonNegative, "RATE", "where the decay ends", 0.0)
    scheduler: str = setting(
        "optimizer", Literal["constant", "linear", "cosine", "wsd"], "NAME",
        "constant, linear, cosine, or wsd to stay at the peak for most of the run",
        defaults.SCHEDULER)
    warmup_steps: int | None = setting(
        "optimizer", Whole, "N", "steps before the peak (default: a twentieth, up to 100)")
    weight_decay: float = setting(
        "optimizer", NonNegative, "F", "never applied to norms and biases", 0.0)
    max_grad_norm: float = setting(
        "optimizer", NonNegative, "F", "clip the gradient to this norm; 0 for never",
        defaults.MAX_GRAD_NORM)
    router_aux_loss_coef: float | None = setting(
        "optimizer", NonNegative, "F", "the weight of the experts' balancing loss")
    neftune_noise_alpha: float | None = setting(
        "optimizer", Positive, "F", "add NEFTune's noise to the token vectors, as with 5")

    loss_type: str | None = setting(
        "loss", Literal[
            "dpo", "sigmoid", "ipo", "orpo", "simpo", "kto", "dapo", "grpo", "dr_grpo", "rloo"],
        "NAME", "for dpo: dpo, ipo, orpo, simpo or kto (default: by the data); for grpo: dapo (the "
        "default), grpo, dr_grpo or rloo")
    beta: float | None = setting(
        "loss", NonNegative, "F", "for dpo, the rewards' scale (default: 0.1, and 2 for simpo); "
        "for grpo, the KL term's weight (0); for distill, 0 for forward KL to 1 for reverse (1)")
    label_smoothing: float | None = setting(
        "loss", Smoothing, "F", "the share of pairs taken to be wrong")
    simpo_gamma: float | None = setting(
        "loss", NonNegative, "F", "simpo's margin (default: 0.5)")
    desirable_weight: float | None = setting(
        "loss", NonNegative, "F", "kto's weight of a good reply (default: 1)")
    undesirable_weight: float | None = setting(
        "loss", NonNegative, "F", "kto's weight of a bad reply (default: 1)")
    reward: list[str] | None = setting(
        "loss", Texts, "R", "FILE.py:FUNCTION, a reward model, exact_match, last_number, json or "
        "regex:PATTERN; several are added up")
    reward_weights: list[float] | None = setting(
        "loss", Numbers, "W", "what each reward counts for (default: 1)")
    num_generations: int | None = setting(
        "loss", Length, "N", f"completions of each prompt (default: {defaults.NUM_GENERATIONS})")
    max_completion_length: int | None = setting(
        "loss", Count, "N",
        f"the most tokens that the model writes (default: {defaults.MAX_COMPLETION_LENGTH})")
    temperature: float | None = setting(
        "loss", Positive, "F", "of what the model writes, and of the loss (default: 1)")
    scale_rewards: str | None = setting(
        "loss", Literal["group", "batch", "none"], "NAME",
        "divide advantages by the deviation in the group (the default), the batch, or none")
    num_iterations: int | None = setting(
        "loss", Count, "N", "steps on each batch of completions (default: 1)")
    epsilon: float | None = setting(
        "loss", NonNegative, "F", "in the later steps, clip ratios this far from 1 (default: 0.2)")
    epsilon_high: float | None = setting(
        "loss", NonNegative, "F", "another bound above 1")
    importance_sampling_level: str | None = setting(
        "loss", Literal["token", "sequence"], "NAME",
        "the ratios are each token's (the default), or as in GSPO, each sequence's")
    mask_truncated_completions: bool | None = setting(
        "loss", Switch, "", "do not train on a completion that is cut short")
    tools: list[str] | None = setting(
        "loss", Texts, "FILE.py:FUNCTION", "functions that the model may call")
    chat_template_kwargs: dict[str, object] | None = setting(
        "loss", JsonObject, "JSON",
        """values for the template, as in '{"enable_thinking": false}'""")
    teacher: str | None = setting(
        "loss", Text, "M", "a model with the same tokenizer")
    on_policy_fraction: float | None = setting(
        "loss", Share, "F", "the share of steps on the model's own replies (default: 1 for bare "
        "prompts, and else 0)")
    class_names: list[str] | None = setting(
        "loss", Texts, "NAME", "the classes, in order (default: the data's labels)")
    problem_type: str | None = setting(
        "loss", Literal["single_label_classification", "multi_label_classification", "regression"],
        "NAME", "single_label_classification, multi_label_classification or regression (default: "
        "from the labels)")
    center_rewards_coefficient: float | None = setting(
        "loss", NonNegative, "F", "the weight of a term that keeps the scores around zero")

    from_scratch: bool | None = setting(
        "scratch", Switch, "", "take only the model's config, and start from random weights")

    base_model: str | None = setting(
        "model", Text, "M", "the base of an adapter or a run, in place of the one that it names")
    tokenizer: str | None = setting(
        "model", Text, "M", "another model's, for one that has none or is trained from scratch")
    lora_r: int | None = setting(
        "model", Count, "RANK", "train a LoRA adapter; without it, all weights train")
    lora_alpha: float | None = setting(
        "model", Positive, "F", "the adapter's scale times its rank (default: twice the rank)")
    lora_dropout: float = setting(
        "model", Rate, "F", "dropout on the adapter's input", 0.0)
    lora_target_modules: list[str] | None = setting(
        "model", Names, "NAME", "projections by transformers' names (default: all-linear)")
    use_rslora: bool | None = setting(
        "model", Switch, "", "scale the adapter by alpha over the root of its rank")
    use_dora: bool | None = setting(
        "model", Switch, "", "also train the magnitude of each adapted output")
    lora_modules_to_save: list[str] | None = setting(
        "model", Names, "NAME", "layers that train whole beside the adapter, such as lm_head")
    trainable_token_indices: list[int] | None = setting(
        "model", TokenIds, "ID", "tokens whose rows train beside the adapter")
    load_in_8bit: bool | None = setting(
        "model", Switch, "", "hold the projections as int8 (default: as a run's were in training)")
    load_in_4bit: bool | None = setting(
        "model", Switch, "", "hold them as NF4; with either, a LoRA adapter is what trains")
    train_in_8bit: bool | None = setting(
        "model", Switch, "", "train all weights, held in 8 bits; adamw's state is then in 8 too")
    frozen_blocks: int | None = setting(
        "model", Whole, "N", "leave this many of the first blocks, and the embedding, untrained")
    dtype: str | None = setting(
        "model", Literal["float32", "bfloat16", "mixed_bfloat16", "float16", "mixed_float16"],
        "TYPE", "float32, bfloat16, float16, or mixed_ and either of those two (default: float32 "
        "on a CPU, float16 on a T4, and else bfloat16)")
    gradient_checkpointing: bool | None = setting(
        "model", Switch, "", "recompute more to use less memory (default: where it is needed)")

    mesh: dict[str, int] | None = setting(
        "devices", Mesh, "AXIS=N", "as in fsdp=-1,tensor=2 (default: the best that fits)")
    check_memory: bool = setting(
        "devices", Switch, "", "refuse work that is not expected to fit", True)
    hardware: str | None = setting(
        "devices", Text, "NAME", "such as tpu-v3-8, tpu-v5e-16, t4, l4, a100-80gb or h100")
    devices: int | None = setting(
        "devices", Count, "N", "how many GPUs")
    device_memory: int | None = setting(
        "devices", Size, "SIZE", "each device's memory, as in 16GiB")

    distributed: bool = setting(
        "hosts", Switch, "", "join the other hosts of this TPU pod or Slurm job", False)
    coordinator: str | None = setting(
        "hosts", Address, "HOST:PORT", "or join by hand: where process 0 listens")
    num_processes: int | None = setting(
        "hosts", Count, "N", "with --coordinator: how many processes there are")
    process_id: int | None = setting(
        "hosts", Whole, "I", "with --coordinator: which one this is, from 0")

    save_steps: int | None = setting(
        "saving", Count, "N", "steps between checkpoints")
    save_minutes: float | None = setting(
        "saving", Positive, "N", "minutes between checkpoints (default: 10, without --save-steps)")
    keep_checkpoints: int = setting(
        "saving", Count, "N", "how many of the latest to keep, besides the best",
        defaults.KEEP_CHECKPOINTS)
    checkpoint_dir: str | None = setting(
        "saving", Text, "FOLDER", "keep checkpoints elsewhere, such as gs://bucket/run")
    time_limit: str | None = setting(
        "saving", Duration, "TIME", "save and stop within this time, as in 8h or 90m")
    push_to_hub: str | None = setting(
        "saving", Text, "REPO", "upload the result to this hub repository")
    hub_private: bool = setting(
        "saving", Switch, "", "make the repository private, and refuse a public one", True)
    hub_checkpoints: bool = setting(
        "saving", Switch, "", "upload checkpoints too, and resume from them on any machine", False)

    eval_steps: int | None = setting(
        "watching", Count, "N", "steps between validations (default: an epoch)")
    metric: list[str] | None = setting(
        "watching", Texts, "R", "score replies to the held-out prompts, by what --reward takes")
    metric_for_best_model: str | None = setting(
        "watching", Text, "NAME", "what the best checkpoint is best by (default: loss, or reward)")
    early_stopping_patience: int | None = setting(
        "watching", Count, "N", "stop after this many validations with no new best")
    report_to: list[str] | None = setting(
        "watching", Loggers, "NAME", "tensorboard, wandb, both, or none")
    samples: int = setting(
        "watching", Whole, "N", "prompts to reply to, before and after training", 3)
    sample_steps: int | None = setting(
        "watching", Count, "N", "steps between sample replies")
    profile_steps: int | None = setting(
        "watching", Count, "N", "trace this many steps, after the first, with JAX's profiler")

    # The command that trains with them. It is no flag.
    command: str = "sft"
# fmt: on


FIELDS = settings_of(Settings)
# These say where a command runs, and are no part of a run. Only `plan` takes `HARDWARE`.
HOSTS = ("distributed", "coordinator", "num_processes", "process_id")
HARDWARE = ("hardware", "devices", "device_memory")
LENGTHS = ("epochs", "max_steps", "max_tokens")
HOLDING_OUT = ("eval_data", "eval_split", "eval_fraction")
# Of each training command's loss.
OWN_SETTINGS: dict[str, tuple[str, ...]] = {
    "sft": (),
    "pretrain": (),
    "dpo": (
        *("loss_type", "beta", "label_smoothing", "simpo_gamma"),
        *("desirable_weight", "undesirable_weight"),
    ),
    "grpo": (
        *("reward", "reward_weights", "num_generations", "max_completion_length", "temperature"),
        *("loss_type", "beta", "scale_rewards", "num_iterations", "epsilon", "epsilon_high"),
        *("importance_sampling_level", "mask_truncated_completions", "tools"),
        "chat_template_kwargs",
    ),
    "distill": ("teacher", "beta", "temperature", "on_policy_fraction", "max_completion_length"),
    "classify": ("class_names", "problem_type"),
    "reward": ("center_rewards_coefficient",),
}
OF_LOSSES = tuple(name for name, field in FIELDS.items() if field.group == "loss")
_OF_REPLIES = ("metric", "samples", "sample_steps")
_UNUSED = {
    "dpo": ("neftune_noise_alpha",),
    "grpo": ("neftune_noise_alpha", "packing", "max_tokens"),
    "pretrain": ("metric",),
    "classify": _OF_REPLIES,
    "reward": ("neftune_noise_alpha", *_OF_REPLIES),
}
# The settings that each training command does not have.
FOREIGN = {
    command: (
        *(name for name in OF_LOSSES if name not in own),
        *["from_scratch"] * (command != "pretrain"),
        *_UNUSED.get(command, ()),
    )
    for command, own in OWN_SETTINGS.items()
}
QUANTIZING = ("load_in_8bit", "load_in_4bit")
# From a setting to its argument of `enable_lora`.
LORA_OPTIONS = {
    name: name.removeprefix("lora_")
    for name in FIELDS
    if name.startswith(("lora_", "use_", "trainable_")) and name != "lora_r"
}


def as_list(sources: str | list[str] | None) -> list[str]:
    return [sources] if isinstance(sources, str) and sources else list(sources or ())


def lora_options(settings: Settings) -> dict[str, Any]:
    """Those that are given, as `enable_lora` takes them."""
    options = {argument: getattr(settings, name) for name, argument in LORA_OPTIONS.items()}
    return {argument: value for argument, value in options.items() if value}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"

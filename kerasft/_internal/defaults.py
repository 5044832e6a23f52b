"""The defaults that Python and the command line share, and that need neither data nor devices."""

OPTIMIZER, SCHEDULER, MAX_GRAD_NORM = "adamw", "cosine", 1.0
SAVE_MINUTES, KEEP_CHECKPOINTS = 10, 2
MAX_NEW_TOKENS = 256
# The first is the default.
GGUF_QUANTIZATIONS = ("f16", "bf16", "q8_0", "q4_0")
# As they are stored: what `int8` asks for, and what `train_in_8bit` does.
INT8, TRAINABLE_INT8 = "int8-g32", "int8-g32-trainable"
# TRL's.
NUM_GENERATIONS, MAX_COMPLETION_LENGTH = 8, 512
# The share of a device's memory that is left after the runtime's own.
USABLE_MEMORY = 0.9


def learning_rate(has_adapter: bool, gently: bool, from_scratch: bool) -> float:
    """AdamW's. A language model that learns from preferences or rewards moves `gently`."""
    with_adapter, without = (1e-5, 1e-6) if gently else (2e-4, 2e-5)
    return 6e-4 if from_scratch else with_adapter if has_adapter else without


def optimizer(trains_in_8bit: bool, name: str = OPTIMIZER) -> str:
    """Beside weights in 8 bits, AdamW's state is in 8 bits too."""
    return "adamw_8bit" if trains_in_8bit and name == "adamw" else name


def warmup_steps(total_steps: int) -> int:
    return min(total_steps // 20, 100)

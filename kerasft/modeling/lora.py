"""An adapter's settings, as PEFT's `LoraConfig` has them."""

import functools
import math
from dataclasses import asdict, dataclass
from typing import Any

from kerasft._internal.errors import InputError, require_at_least

DEFAULT_RANK = 16
QUANTIZED_NEEDS_ADAPTER = (
    f"Quantized weights cannot learn, so a LoRA adapter of rank {DEFAULT_RANK} trains."
)
ALL_TRAIN_IN_8BIT = (
    "This model trains all its weights in 8 bits, so it takes no adapter. For LoRA on a frozen "
    "8-bit base, load it with --load-in-8bit (in Python, load_in_8bit=True)."
)


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    # Projections by their names in transformers, such as `q_proj`.
    target_modules: tuple[str, ...]
    # The tokens whose rows in the embedding and the head train too.
    token_ids: tuple[int, ...] = ()
    use_rslora: bool = False
    use_dora: bool = False
    # Layers that train whole, by their names in transformers.
    modules_to_save: tuple[str, ...] = ()
    # Each module that has another rank or alpha, with those. A rank of 0 leaves it as it is.
    exceptions: tuple[tuple[str, int, float], ...] = ()
    # The name and shape of each tensor for a part that is not loaded, such as a vision tower.
    unloaded: tuple[tuple[str, tuple[int, ...]], ...] = ()
    # The targets and the modules to save that are in a vision tower, or in its projector.
    tower_targets: tuple[str, ...] = ()
    tower_saved: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.rank, int) or self.rank < 1:
            raise InputError(f"The LoRA rank must be a whole number from 1. Received: {self.rank}.")
        require_at_least("LoRA dropout", self.dropout, 0)
        if not 0 < self.alpha < math.inf or self.dropout >= 1:
            raise InputError(
                "LoRA alpha must be above 0, and its dropout below 1. "
                f"Received: alpha={self.alpha}, dropout={self.dropout}."
            )

    @property
    def name(self) -> str:
        return "rs" * self.use_rslora + ("DoRA" if self.use_dora else "LoRA")

    @property
    def names_tower(self) -> bool:
        return bool(self.tower_targets or self.tower_saved)

    @property
    def scale(self) -> float:
        return self.scale_of("")

    def size_of(self, module: str) -> tuple[int, float]:
        """A module's rank and alpha, by its full name in the text model."""
        return self._sizes.get(module, (self.rank, self.alpha))

    @functools.cached_property
    def _sizes(self) -> dict[str, tuple[int, float]]:
        return {module: (rank, alpha) for module, rank, alpha in self.exceptions}

    def scale_of(self, module: str) -> float:
        rank, alpha = self.size_of(module)
        return rank and alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def unloaded_targets(self) -> list[str]:
        ending = ".lora_A.weight"
        return [name.removesuffix(ending) for name, _ in self.unloaded if name.endswith(ending)]

    def as_json(self) -> dict[str, Any]:
        """Stored runs are compared by this, so what they lack is left out while it is unused."""
        kept = ("dropout", "target_modules")
        return {name: value for name, value in asdict(self).items() if value or name in kept}

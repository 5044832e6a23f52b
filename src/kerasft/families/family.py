"""What a family must say about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kerasft.errors import InputError, suggest
from kerasft.families.config import Config
from kerasft.layers.spec import Lora, Spec


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    read: Callable[[Config], Spec]
    # The prefix of the body's tensors, which checkpoints saved without a head leave out.
    body: str
    # From a layer's path here to its module in transformers. `{}` stands for the block's number.
    modules: Mapping[str, str]
    # Whether kernels are stored `[inputs, outputs]`, as ours are, and not the other way round.
    stores_inputs_first: bool = False
    # Matches stored tensors that are constants of the architecture, or no part of the text model.
    buffers: str = r"rotary_emb\.inv_freq$"
    # From a pattern in other spellings of the stored names to what replaces it.
    renames: Mapping[str, str] = field(default_factory=dict)
    # The modules whose names depend on the config.
    other_modules: Callable[[Spec], Mapping[str, str]] | None = None
    # The type of the multimodal model that holds this one as its `text_config`.
    inside: str | None = None

    def spec(self, fields: Mapping[str, Any]) -> Spec:
        config = Config(fields)
        config.require_default("quantization_config")
        config.require_default("pruned_heads", {})
        config.require_default("is_causal", True)
        config.require_default("add_cross_attention", False)
        if fields.get("auto_map") and fields.get("architectures") != [self.architecture]:
            config.refuse("auto_map", "The model is its own code, which kerasft never runs")
        return self.read(config)

    def lora(
        self, rank: int, alpha: float | None, dropout: float, targets: Sequence[str] | str
    ) -> Lora:
        names = (targets,) if isinstance(targets, str) else tuple(targets)
        if names == ("all-linear",):
            names = self.lora_targets()
        self.lora_paths(names)
        return Lora(rank, 2 * rank if alpha is None else alpha, dropout, names)

    def lora_paths(self, targets: Sequence[str]) -> list[str]:
        """The projections that PEFT would pick for these names: those whose module ends in one."""
        projections = self._projections()
        for target in targets or [""]:
            if not any(module.endswith(f".{target}") for module in projections.values()):
                valid = self.lora_targets()
                raise InputError(
                    f"The LoRA target {target!r} matches no projection in a {self.model_type} "
                    f"block. The valid names are {', '.join(valid)}.{suggest(target, valid)}"
                )
        endings = tuple(f".{target}" for target in targets)
        return [path for path, module in projections.items() if module.endswith(endings)]

    def lora_targets(self) -> tuple[str, ...]:
        names = (module.rpartition(".")[2] for module in self._projections().values())
        return tuple(dict.fromkeys(names))

    def _projections(self) -> dict[str, str]:
        inside = ("blocks/attention/", "blocks/mlp/")
        paths = (path for path in self.modules if path.startswith(inside))
        return {path: self.modules[path] for path in paths if not path.endswith("_norm")}

    def adapter_module(self, path: str) -> str:
        """PEFT names the live module, and every head is `lm_head` however it is stored."""
        return "lm_head" if path == "head" else self.modules[path]

"""What a family must say about itself."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from kerasft._internal.errors import InputError
from kerasft.families.config import Config
from kerasft.families.spec import Spec


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    read: Callable[[Config], Spec]
    # The prefix of the body's tensors, which checkpoints saved without a head leave out.
    body: str
    # From a layer's path here to its module in transformers. `{}` stands for the block's number,
    # and a second for the expert's.
    modules: Mapping[str, str]
    # Whether kernels are stored `[inputs, outputs]`, as ours are, and not the other way round.
    stores_inputs_first: bool = False
    # Matches stored tensors that are constants of the architecture, or no part of the text model.
    buffers: str = r"rotary_emb\.inv_freq$"
    # From a pattern in other spellings of the stored names to what replaces it.
    renames: Mapping[str, str] = field(default_factory=dict)
    # The modules whose names depend on the config.
    other_modules: Callable[[Spec], Mapping[str, str]] | None = None
    # The types of the multimodal models that hold this one as their `text_config`; what they call
    # it; and the defaults that it has there.
    inside: tuple[str, ...] = ()
    inner_name: str = "language_model."
    inner_defaults: Mapping[str, Any] = field(default_factory=dict)
    # Whether transformers' `AutoModelForCausalLM` takes the text model out of that one.
    opens_alone: bool = False
    # Other names under which a file may hold the embedding, or a copy of it.
    embedding_copies: tuple[str, ...] = ()
    # Its class here.
    task: Literal["CausalLM", "Seq2SeqLM", "TextClassifier"] = "CausalLM"
    # Whether an adapter may train the embedding or some of its rows.
    adapts_tables: bool = True
    # Whether its released models' activations stay within float16's range.
    fits_float16: bool = True
    # For each layer that is no projection, norm or table: its weights' names within its module.
    tensors: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # A further pattern for `buffers`, which depends on the config.
    other_buffers: Callable[[Spec], str] | None = None
    # What takes the place of `body` once transformers has loaded the model, and so in adapters.
    live_body: str | None = None
    # The projections that PEFT will not adapt.
    unadapted: tuple[str, ...] = ()
    # Whether it is saved with all a block's experts in one tensor; and whether PEFT reads their
    # adapters only in that form. Either form is read.
    stacks_experts: bool = False
    stacks_adapters: bool = False
    # As `stores_inputs_first`, for the experts alone.
    experts_inputs_first: bool = False
    # Whether its encoder takes pictures and sound, through towers that are part of the backbone.
    has_senses: bool = False
    # From a config as it is held here to the one that an export has.
    as_stored: Callable[[Mapping[str, Any]], dict[str, Any]] = dict

    @property
    def classifies(self) -> bool:
        return self.task == "TextClassifier"

    def spec(self, fields: Mapping[str, Any]) -> Spec:
        config = Config(fields)
        config.require_default("pruned_heads", {})
        config.require_default("is_causal", True)
        config.require_default("add_cross_attention", False)
        if fields.get("auto_map") and fields.get("architectures") != [self.architecture]:
            config.refuse("auto_map", "The model is its own code, which kerasft never runs")
        return self.read(config)

    def is_other_part(self, name: str) -> bool:
        """Whether a module or a tensor of a multimodal model is outside the text model."""
        return bool(self.inside and re.search(self.buffers, f"{name}."))

    def module(self, path: str) -> str:
        if path not in self.modules:
            raise InputError(
                f"The family {self.model_type} has no name for its layer {path}. Give one in the "
                "modules of register_family."
            )
        return self.modules[path]

    def adapter_module(self, path: str) -> str:
        """PEFT names the live module, and every head is `lm_head` however it is stored."""
        module = "lm_head" if path == "head" else self.module(path)
        return module.replace(self.body, self.live_body, 1) if self.live_body else module

    def adapter_modules(self, path: str, blocks: Iterable[int], experts: int | None) -> list[str]:
        """A layer's, in each of those blocks and for each expert."""
        module = self.adapter_module(path)
        return [module.format(block, expert) for block in blocks for expert in range(experts or 1)]


def other_name(name: str) -> str:
    """One spelling for a module or a tensor of another part, whichever version named it."""
    return name.removeprefix("model.").replace(".vision_model.", ".")

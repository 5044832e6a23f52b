"""Which layers an adapter's names mean, by PEFT's rule: those whose module ends in one."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kerasft._internal.errors import InputError, suggest
from kerasft.families.family import Family, other_name
from kerasft.modeling.lora import Lora

TABLES = ("token_embedding", "head")
_ROUTER, _EXPERTS = "blocks/router", "blocks/experts/"
_PER_LAYER = "per_layer_embedding/projection"
TOKEN_ROWS = "Training tokens' rows (add_tokens, trainable_token_indices)"


def new_lora(
    family: Family,
    rank: int,
    *,
    alpha: float | None = None,
    dropout: float = 0.0,
    target_modules: Sequence[str] | str = "all-linear",
    use_rslora: bool = False,
    use_dora: bool = False,
    modules_to_save: Sequence[str] | str = (),
    exceptions: Iterable[Sequence[Any]] = (),
    unloaded: Iterable[Sequence[Any]] = (),
    tower_targets: Sequence[str] = (),
    tower_saved: Sequence[str] = (),
) -> Lora:
    targets, adapted_there = split_names(family, target_modules)
    saved, saved_there = split_names(family, modules_to_save)
    if targets == ("all-linear",):
        targets = _last_names(m for path, m in _projections(family).items() if path != _ROUTER)
    alpha = 2 * rank if alpha is None else alpha
    lora = Lora(rank, alpha, dropout, targets, (), bool(use_rslora), bool(use_dora), saved)
    lora = replace(
        lora,
        exceptions=tuple((module, own, scaled_by) for module, own, scaled_by in exceptions),
        unloaded=tuple((name, tuple(shape)) for name, shape in unloaded),
        tower_targets=(*tower_targets, *adapted_there),
        tower_saved=(*tower_saved, *saved_there),
    )
    _check_mixture(family, lora)
    _check_tables(family, lora)
    return lora


def split_names(family: Family, names: Sequence[str] | str) -> tuple[tuple[str, ...], ...]:
    """Those of the text model, and those that begin with another part, such as its tower."""
    given = _as_tuple(names)
    others = [name for name in given if family.is_other_part(str(name))]
    return tuple(n for n in given if n not in others), tuple(map(other_name, others))


def adapted_layers(family: Family, lora: Lora, tied: bool = False) -> set[str]:
    """A layer that trains whole gets no adapter. A `tied` head is the embedding."""

    def own(paths: Iterable[str]) -> set[str]:
        return {"token_embedding" if tied and path == "head" else path for path in paths}

    if not lora.target_modules and (lora.tower_targets or lora.unloaded_targets()):
        return set()
    what = f"The LoRA target {{!r}} matches no projection or table in a {family.model_type} model."
    modules = _projections(family) | {path: family.adapter_module(path) for path in TABLES}
    saved = (path for path, module in modules.items() if is_named(module, lora.modules_to_save))
    if found := own(_matching(modules, lora.target_modules or [""], what)) - own(saved):
        return found
    raise InputError("Every LoRA target is in modules_to_save too. Leave one to be adapted.")


def saved_layers(family: Family, lora: Lora, layers: Collection[str]) -> set[str]:
    """Those of the model's `layers` that train whole. A tied head is the embedding."""
    paths = (path for path in (*layers, "head") if not path.startswith((_ROUTER, _EXPERTS)))
    paths = (path for path in paths if path not in family.tensors)
    what = "modules_to_save has {!r}, which is no layer that can train whole."
    found = _matching({p: family.adapter_module(p) for p in paths}, lora.modules_to_save, what)
    saved = {path if path in layers else "token_embedding" for path in found}
    if "token_embedding" in saved:
        require_trainable_embedding(family, "modules_to_save with the embedding or a tied head")
    return saved


def require_trainable_embedding(family: Family, feature: str) -> None:
    if not family.adapts_tables:
        raise InputError(
            f"{feature} does not apply to an encoder-decoder model under LoRA, as PEFT would tie "
            "its tables otherwise when it loads the adapter. Drop it, or train all the weights."
        )


def require_floats(family: Family, quantized_layers: Iterable[str]) -> None:
    """Takes the paths of the quantized layers that are to train whole, which must be none."""
    if names := _last_names(map(family.module, quantized_layers)):
        raise InputError(
            f"modules_to_save has {', '.join(names)}, but quantized weights cannot learn. Make "
            "that a LoRA target instead, or do not quantize the model."
        )


def _check_mixture(family: Family, lora: Lora) -> None:
    """PEFT adapts experts and routers as bare parameters, with gate and up as one."""
    paths = {path for path in adapted_layers(family, lora) if path.startswith((_ROUTER, _EXPERTS))}
    joined = {f"{_EXPERTS}gate", f"{_EXPERTS}up"}
    if len(paths & joined) == 1 and joined <= family.modules.keys():
        gate, up = _last_names(family.modules[_EXPERTS + name] for name in ("gate", "up"))
        raise InputError(
            f"PEFT adapts the experts' {gate} and {up} together. Name both or neither."
        )
    for name in ("dropout", "use_rslora", "use_dora"):
        if paths and getattr(lora, name):
            modules = _projections(family).items()
            others = _last_names(m for path, m in modules if path.startswith("blocks/attention/"))
            raise InputError(
                f"PEFT cannot apply LoRA's {name} to experts or routers. Drop it, or give only "
                f"these as the target modules: {', '.join(others)}."
            )


def _check_tables(family: Family, lora: Lora) -> None:
    if adapted_layers(family, lora).isdisjoint(TABLES):
        return
    require_trainable_embedding(family, "An adapter of the embedding or the head")
    if lora.use_dora:
        raise InputError(
            "kerasft does not implement DoRA on the embedding or the head. Drop use_dora or those "
            "targets; or merge such an adapter with PEFT's merge_and_unload, and load the result."
        )


def _projections(family: Family) -> dict[str, str]:
    """They are inside a mixer or a feed-forward layer, but for two."""
    inside = (p for p in family.modules if p.count("/") > 1 or p in (_ROUTER, _PER_LAYER))
    others = {*family.tensors, *family.unadapted}
    paths = (path for path in inside if not path.endswith("_norm") and path not in others)
    return {path: family.adapter_module(path) for path in paths}


def _matching(modules: Mapping[str, str], names: Sequence[str], complaint: str) -> set[str]:
    for name in names:
        if not any(is_named(module, [name]) for module in modules.values()):
            valid = _last_names(modules.values())
            raise InputError(
                f"{complaint.format(name)} The valid names are {', '.join(valid)}."
                f"{suggest(str(name), valid)}"
            )
    return {path for path, module in modules.items() if is_named(module, names)}


def is_named(module: str, names: Iterable[str]) -> bool:
    return f".{module}".endswith(tuple(f".{name}" for name in names))


def _last_names(modules: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(module.rpartition(".")[2] for module in modules))


def _as_tuple(names: Sequence[str] | str | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())

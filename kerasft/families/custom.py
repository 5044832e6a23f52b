"""A family from outside the package, told as its differences from a known one."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from kerasft._internal.errors import InputError, suggest
from kerasft._internal.notices import warn
from kerasft.families import FAMILIES
from kerasft.families.config import Config
from kerasft.families.spec import Spec

Reader = Callable[[dict[str, Any]], Mapping[str, Any]]

_SWITCH = (False, True)
# The fields of a `Spec` that are public, each with its choices, or else `float`.
_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("query_scale", "embedding_scale", "score_cap", "logit_cap"), float),
    **dict.fromkeys(("attention_bias", "mlp_bias", "gated_mlp", "parallel"), _SWITCH),
    "output_norms": _SWITCH,
    "norm": ("rms", "layer"),
    "norm_offset": (0, 1),
    "input_norms": (0, 1, 2),
    "key_norm": (None, "head", "whole"),
}


def register_family(
    model_type: str,
    architecture: str,
    *,
    like: str,
    config: Reader | None = None,
    settings: Reader | None = None,
    modules: Mapping[str, str] | None = None,
    mixers: Callable[[dict[str, Any]], Mapping[int, Callable[..., Any]]] | None = None,
) -> None:
    """Lets `from_preset` load another type of model. Compare its logits with transformers'.

    Args:
        model_type, architecture: As in its `config.json`.
        like: The known type that it is nearest to.
        config: From its config to any fields that `like` spells otherwise.
        settings: From its config to what differs in the maths. `docs/models.md` lists the names.
        modules: From a layer's path to its module, where that differs. `{}` is the block's number.
        mixers: From its config to the blocks that have a `kerasft.layers.Mixer` in place of
            attention: each block's number, and the class or a `functools.partial` of it.

    Example:
        kerasft.register_family("twin", "TwinForCausalLM", like="llama")
    """
    if like not in FAMILIES:
        raise InputError(f"like must be one of {', '.join(FAMILIES)}. Received: {like!r}.")
    known, own = FAMILIES[like], dict(modules or {})
    paths = sorted({path for family in FAMILIES.values() for path in family.modules})
    for path, module in own.items():
        if path not in paths and not (mixers and f"{path}/".startswith("blocks/mixer/")):
            raise InputError(f"modules has {path!r}. The layers are {', '.join(paths)}.")
        if module.count("{}") != (wanted := path.startswith("blocks/") + ("/experts/" in path)):
            raise InputError(f"The module of {path} needs {wanted} of {{}}. Received: {module!r}.")

    def read(found: Config) -> Spec:
        spec = known.read(found.replacing(**config(dict(found.fields))) if config else found)
        changes = settings(dict(found.fields)) if settings else {}
        if not isinstance(changes, Mapping):
            raise InputError(f"settings must give a dict. Received: {changes!r}.")
        for name, value in changes.items():
            _check(name, value)
        given = dict(mixers(dict(found.fields))) if mixers else {}
        if wrong := [
            b for b, make in given.items() if b not in range(spec.depth) or not callable(make)
        ]:
            raise InputError(
                f"mixers must give a Mixer's class for blocks from 0 to {spec.depth - 1}. "
                f"Received: {wrong[0]!r}: {given[wrong[0]]!r}."
            )
        spec = dataclasses.replace(spec, **changes, mixers={**spec.mixers, **given})
        if spec.input_norms == 1 and not spec.parallel:
            raise InputError(
                "With input_norms of 1, the MLP takes the block's input. Set parallel."
            )
        return spec

    def other_modules(spec: Spec) -> Mapping[str, str]:
        return {**(known.other_modules(spec) if known.other_modules else {}), **own}

    if model_type in FAMILIES:
        warn(f"{model_type} was known already. This registration takes its place.")
    parent, dot, _ = {**known.modules, **own}["token_embedding"].rpartition(".")
    family = dataclasses.replace(known, model_type=model_type, architecture=architecture)
    FAMILIES[model_type] = dataclasses.replace(
        family, read=read, body=parent + dot, other_modules=other_modules, inside=()
    )


def _check(name: str, value: object) -> None:
    if name not in _SETTINGS:
        raise InputError(
            f"A family has no setting {name!r}. It has {', '.join(_SETTINGS)}."
            f"{suggest(name, _SETTINGS)}"
        )
    if (choices := _SETTINGS[name]) is not float:
        if value not in choices:
            raise InputError(f"The setting {name} must be one of {choices}. Received: {value!r}.")
    elif not (value > 0 if isinstance(value, int | float) else value is None and "cap" in name):
        raise InputError(f"The setting {name} must be a number above 0. Received: {value!r}.")

"""The settings of an adapter that a model already has, and which a run goes on training."""

from dataclasses import replace
from typing import Any

from kerasft._internal.errors import InputError
from kerasft.families import adapting
from kerasft.formats.preset import Preset
from kerasft.recipes.settings import Settings, flag


def adopted(asked: Settings, preset: Preset) -> Settings:
    """Fills in the adapter's own settings, and refuses any that is asked to be otherwise."""
    own = _settings_of(preset)
    conflicts = [
        f"  {flag(name)} is {_shown(value)}, and the adapter's is {_shown(own[name])}"
        for name in own
        if (value := getattr(asked, name)) != getattr(Settings, name)
        and not _agrees(name, value, own[name], preset)
    ]
    if conflicts:
        raise InputError(
            "\n".join([f"{asked.model} already has an adapter, with other settings:", *conflicts])
            + "\nTo go on training it, leave those out of the flags and of any --config. For a "
            "new adapter, merge this one first with `kerasft export`."
        )
    # Tokens' rows also come from --add-tokens, and a pattern of targets is not a list of names.
    del own["trainable_token_indices"]
    if not isinstance(own["lora_target_modules"], list):
        del own["lora_target_modules"]
    return replace(asked, **{name: value for name, value in own.items() if value})


def _settings_of(preset: Preset) -> dict[str, Any]:
    """A checkpoint has names of its own for three of PEFT's settings."""
    config = dict(preset.adapter_config or {})
    for ours, theirs in ("tower_targets", "target_modules"), ("tower_saved", "modules_to_save"):
        if ours in config:
            config[theirs] = [*config.get(theirs, ()), *config[ours]]
    ids = config.get("token_ids") or config.get("trainable_token_indices") or []
    return {
        "lora_r": config.get("r", 8),
        "lora_alpha": config.get("alpha") or config.get("lora_alpha", 8),
        "lora_dropout": config.get("dropout") or config.get("lora_dropout") or 0.0,
        "lora_target_modules": config.get("target_modules"),
        "use_rslora": bool(config.get("use_rslora")),
        "use_dora": bool(config.get("use_dora")),
        "lora_modules_to_save": config.get("modules_to_save") or [],
        "trainable_token_indices": next(iter(ids.values())) if isinstance(ids, dict) else ids,
    }


def _agrees(name: str, asked: Any, own: Any, preset: Preset) -> bool:
    if name == "lora_target_modules":
        return bool(own) and _adapted(asked, preset) == _adapted(own, preset)
    if name == "trainable_token_indices":
        return set(asked) <= set(own)
    return bool(set(asked) == set(own) if isinstance(own, list) else asked == own)


def _adapted(names: str | list[str], preset: Preset) -> set[str]:
    """The layers that the names mean, since `all-linear` and a list may mean the same."""
    try:
        lora = adapting.new_lora(preset.family, 1, target_modules=names)
    except InputError:
        return {names} if isinstance(names, str) else set(names)
    return adapting.adapted_layers(preset.family, lora) | (
        {"tower"} if lora.tower_targets else set()
    )


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value)) or "none"
    return ("off", "on")[value] if isinstance(value, bool) else str(value)

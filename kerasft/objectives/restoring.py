"""Finds the functions and the models that a `.keras` file knows only by name."""

from typing import Any

import keras

from kerasft._internal.errors import InputError
from kerasft.rewards import built_in


def restored(identity: str) -> Any:
    """No file is ever run for it."""
    if built_in.named(identity):
        return identity
    name = identity.partition(":")[0]
    if (found := keras.saving.get_registered_object(name)) is None:
        raise InputError(
            f"This model was compiled with {name}, which its file cannot hold. Give load_model "
            f'custom_objects={{"{name}": ...}}, or compile=False.'
        )
    return found

"""Imports a package that only one of kerasft's extras installs."""

import importlib
from typing import Any

from kerasft._internal.errors import InputError


def imported(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the package {error.name}. Install kerasft with its {extra} extra: "
            f'pip install ".[{extra}]".'
        ) from None

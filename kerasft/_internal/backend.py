"""Prepares for Keras without importing it: chooses its backend, and registers saved classes."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from kerasft._internal.defaults import USABLE_MEMORY
from kerasft._internal.errors import InputError


def select_jax() -> None:
    """Selects JAX if no backend is chosen. Fails if it is too late for that."""
    if "keras" in sys.modules:
        require_jax()
    elif not os.environ.get("KERAS_BACKEND"):
        os.environ["KERAS_BACKEND"] = "jax"


def use_most_of_a_gpu() -> None:
    """JAX would leave a quarter unused. It reads this when it first looks at the devices."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(USABLE_MEMORY))
    # Its own limit, of 64, is less than a long row's offloaded activations. The plan checks those.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "4096")


def require_jax() -> None:
    keras = sys.modules.get("keras")
    chosen = keras.backend.backend() if keras else os.environ.get("KERAS_BACKEND")
    if chosen != "jax":
        raise InputError(
            f"kerasft needs Keras's JAX backend, but the backend is {chosen!r}. "
            "Set KERAS_BACKEND=jax in the environment, or unset it and import kerasft before "
            "keras. In a notebook, restart the kernel first."
        )


def register_with_keras(public_names: Mapping[str, str]) -> None:
    """Lets `keras.saving.load_model` find kerasft's classes after a bare `import kerasft`.

    Keras imports no module that a saved file names. So each class gets a stand-in, now or when
    Keras is imported, and replaces it when its own module is.
    """

    def register(keras: ModuleType) -> None:
        for saved_name, public_name in public_names.items():
            keras.saving.get_custom_objects().setdefault(saved_name, _stand_in(public_name))

    if "keras" in sys.modules:
        register(sys.modules["keras"])
    else:
        sys.meta_path.insert(0, _AfterKerasImport(register))


def _stand_in(public_name: str) -> type:
    def from_config(config: dict[str, Any]) -> Any:
        return getattr(importlib.import_module("kerasft"), public_name).from_config(config)

    return type(public_name, (), {"from_config": staticmethod(from_config)})


class _AfterKerasImport(importlib.abc.MetaPathFinder):
    def __init__(self, action: Callable[[ModuleType], None]) -> None:
        self._action = action
        self._searching = False

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name != "keras" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                self._action(module)

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec

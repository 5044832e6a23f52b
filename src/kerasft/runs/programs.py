"""Keeps a command's compiled programs for the next, in JAX's compilation cache."""

import contextlib
import hashlib
import os
import platform
import re
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from kerasft.data import cache


def keep() -> None:
    """Leaves alone a cache that the user has set up."""
    if jax.config.values["jax_compilation_cache_dir"] or not _is_safe():
        return
    folder = cache.root().with_name(f"programs-{_processor()}")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        # Loading a model runs dozens of small programs, which together take a second to compile.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()


def _is_safe() -> bool:
    """Hosts would have different caches, though they tune a GPU's kernels together.

    Read back by jaxlib 0.10, a program for several CPU devices can deadlock.
    """
    on_cpus = jax.default_backend() == "cpu"
    return jax.process_count() == 1 and not (on_cpus and jax.device_count() > 1)


def _processor() -> str:
    """Machines may share a home folder, and one's instructions would crash another."""
    facts = Path("/proc/cpuinfo")
    flags = re.search(r"^(flags|Features).*", facts.read_text() if facts.exists() else "", re.M)
    return hashlib.sha256(f"{platform.machine()}{flags and flags[0]}".encode()).hexdigest()[:12]

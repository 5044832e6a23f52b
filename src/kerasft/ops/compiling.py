"""Options for XLA's CPU compiler. They change how fast a program runs, and not what it computes."""

import functools

import jax

# The operations that XLA hands to its library of kernels, YNNPACK.
_LIBRARY = "xla_cpu_experimental_ynn_fusion_type"


def for_training(platform: str) -> dict[str, str]:
    """The library multiplies well, but is slow at the sums in norms and attention."""
    return _known(_LIBRARY, "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT") if platform == "cpu" else {}


def for_decoding(platform: str) -> dict[str, str]:
    """The library reorders a matrix before each product, which a few tokens do not repay."""
    return _known(_LIBRARY, "") if platform == "cpu" else {}


@functools.cache
def _known(name: str, value: str) -> dict[str, str]:
    """Other versions of XLA have other libraries, and refuse the option."""
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return {name: value}

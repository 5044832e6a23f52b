"""What PEFT calls the layers that a weight stands for."""

from kerasft.families.family import Family
from kerasft.modeling.weights import Weight


def modules_of(weight: Weight, family: Family) -> list[str]:
    """PEFT's names for the layers of a kernel or a table, in each block and expert."""
    path = weight.layer_path
    return family.adapter_modules(path.layer, path.blocks or [0], path.experts)

"""Holds a float32 model's frozen projections in bfloat16 while a CPU trains its adapter.

They were released in that type, so nothing is lost. Each block's are widened as it runs, in place
of the copy that a scan makes anyway. Decoding reads its weights where they are, and would be slower
for it, so they are float32 again afterwards.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from kerasft.backbones.backbone import Backbone
from kerasft.formats.preset import is_held_narrow
from kerasft.planning import machine


@contextlib.contextmanager
def frozen_weights(backbone: Backbone, config: Mapping[str, Any]) -> Iterator[None]:
    is_wanted = is_held_narrow(config, backbone.dtype_policy.name, backbone.hardware)
    kernels = (w for w in backbone.base_weights() if is_wanted and w.is_quantizable)
    frozen = [weight for weight in kernels if not weight.trainable and not weight.is_narrow]
    try:
        for weight in frozen:
            weight.narrow()
        machine.release_freed_memory()
        yield
    finally:
        for weight in frozen:
            weight.widen()

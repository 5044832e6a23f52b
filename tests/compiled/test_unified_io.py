"""Unified-IO 2's three sizes as XLA compiles them for GPUs, with rows that are full of pictures."""

import pytest

from kerasft.generation.decoding import Decoder
from kerasft.planning import hardware
from kerasft.recipes import compiling
from tests import shapes
from tests.compiled import hlo
from tests.sampling import sampled
from tests.unified_io import small

# The size, the H100s, the rows, and any flags.
CASES = [
    ("large", 1, 8, {"lora_r": 16}),
    ("large", 1, 8, {}),
    ("XL", 1, 16, {"lora_r": 16, "gradient_checkpointing": True}),
    ("XL", 4, 16, {"mesh": "fsdp=4"}),
    ("XXL", 1, 8, {"lora_r": 16}),
    ("XXL", 8, 32, {"mesh": "fsdp=4,tensor=2"}),
]


def planned(size, devices, rows, flags):
    target = hardware.named("h100", devices, None)
    return shapes.planned(small.released(size), target, 256, 1408, batch_size=rows, **flags)


@pytest.mark.parametrize("case", sampled(CASES, CASES[:1]), ids=str)
def test_a_step_is_as_planned_and_never_waits_for_the_host(case):
    settings, preset, plan = planned(*case)
    program = compiling.compiled_step(settings, preset, plan)
    found, run = compiling.bytes_per_device(program), hlo.instructions(program.as_text())
    memory = plan.memory.total / found - 1
    print(f"\n{case}: {found / 2**30:.2f} GiB, plan {memory:+.1%}")

    assert plan.fits
    assert -0.03 <= memory <= 0.15
    assert all(each.trip_count for each in run if each.kind == "while")
    assert not [each for each in run if each.kind == "conditional"]
    assert any(each.is_fused_attention for each in run)
    # The patches of a picture and of a sound, with their towers' class tokens.
    assert {576 + 1, 128 + 2} <= {size for each in run for size in each.shape}


@pytest.mark.exhaustive
def test_decoding_waits_only_for_the_replies_to_end():
    settings, preset, plan = planned(*CASES[-1])
    with compiling.empty_model(settings, preset, plan, compiling.gpus(plan.hardware)) as model:
        traced = Decoder(model.backbone, model.head).trace(8, 1024, room=64)
        run = hlo.instructions(compiling.without_a_device(traced).as_text())
    assert len([each for each in run if each.kind == "while" and not each.trip_count]) == 1
    assert not [each for each in run if each.kind == "conditional"]

"""Full-size models' whole train steps, compiled from their configs alone."""

import math
import re

import jax
import pytest

from kerasft.planning import hardware
from kerasft.recipes import compiling
from tests import compiled_memory, shapes
from tests.sampling import sampled

pytestmark = pytest.mark.slow


def traced(model, target, length, **flags):
    given = shapes.planned(model, target, length, **flags)
    return given[2], compiling.traced_step(*given, jax.devices())


def compiled(model, length, **flags):
    return traced(model, compiled_memory.cpus(8), length, **flags)[1].lower().compile()


def for_tpu(model, name, length, **flags):
    plan, step = traced(model, hardware.named(name, None, None), length, **flags)
    assert plan.fits
    return plan, step.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    "case",
    sampled(compiled_memory.CASES, compiled_memory.CASES[3::9]),
    ids=lambda case: "-".join(map(str, case)),
)
def test_the_plan_is_within_15_percent_of_the_compiler(case):
    planned, found = compiled_memory.compare(case)
    assert planned == pytest.approx(found, rel=0.15)


@pytest.mark.parametrize(
    ("model", "name", "is_fused"),
    [
        ("Llama-3-8B", "tpu-v3-8", False),
        ("Llama-3-8B", "tpu-v5e-8", True),
        ("Gemma-2-2B", "tpu-v5e-8", True),
        ("Mixtral-8x7B", "tpu-v6e-8", True),
    ],
)
def test_a_large_model_fits_a_tpu_and_lowers_for_it(model, name, is_fused):
    _, text = for_tpu(model, name, 8192, batch_size=1, lora_r=16)
    assert ("tpu_custom_call" in text) == is_fused


def test_fsdp_gathers_one_block_at_a_time():
    config = shapes.CONFIGS["Llama-3.2-1B"]
    text = compiled("Llama-3.2-1B", 256, batch_size=8, mesh="fsdp=8").as_text()
    gathers = re.findall(r"= f32\[([\d,]+)\]\S* all-gather\(.*?op_name=\"([^\"]*)", text)
    sizes = [(math.prod(map(int, shape.split(","))), name) for shape, name in gathers]
    largest_kernel = config["hidden_size"] * config["intermediate_size"]
    in_blocks = [size for size, name in sizes if "while" in name]
    assert max(in_blocks) == largest_kernel
    assert max([size for size, name in sizes if "while" not in name], default=0) < largest_kernel


@pytest.mark.parametrize("mesh", ["fsdp=8", "sequence=8"])
def test_doubling_the_length_at_most_doubles_the_temporaries(mesh):
    flags = {"batch_size": 1, "lora_r": 8, "mesh": mesh, "gradient_checkpointing": True}
    short, long = (
        compiled("SmolLM2-135M", length, **flags).memory_analysis().temp_size_in_bytes
        for length in (32768, 65536)
    )
    assert 1.5 * short < long <= 2.2 * short


def test_gemma_7b_in_8_bits_fits_a_v3_8_and_lowers_for_it():
    plan, text = for_tpu("Gemma-7B", "tpu-v3-8", 2048, batch_size=8, lora_r=16, load_in_8bit=True)
    assert plan.memory.weights * plan.split.mesh.size() / plan.split.mesh.data < 10 * 2**30
    assert "tensor<28x3072x24576xi8>" in text


def test_experts_stay_where_they_are():
    text = compiled("Mixtral-8x7B", 256, batch_size=8, mesh="fsdp=8", lora_r=2).as_text()
    gathers = re.findall(r"= f32\[([\d,]+)\]\S* all-gather\(", text)
    assert 0 < max(math.prod(map(int, shape.split(","))) for shape in gathers) <= 32000 * 4096


def test_a_t5_lowers_with_the_fused_kernel():
    config = shapes.CONFIGS["T5-small"] | {"dropout_rate": 0}
    _, text = for_tpu(config, "tpu-v5e-8", 256, encoder_length=512, batch_size=8)
    assert "tpu_custom_call" in text

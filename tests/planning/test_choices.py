import types
from dataclasses import replace

import hypothesis
import keras
import pytest
from hypothesis import strategies as st

import kerasft
from kerasft.distribution.rules import MeshShape
from kerasft.planning import advice, hardware, machine, search
from tests import shapes


@pytest.fixture(scope="module")
def work():
    target = hardware.named("tpu-v3-8", None, None)
    return shapes.planned("Llama-3-8B", target, 8192, batch_size=1)[2].work


@hypothesis.given(
    chip=st.sampled_from([*hardware.CHIPS.values(), replace(hardware.CPU, memory=2**36)]),
    devices=st.sampled_from([1, 2, 3, 6, 8]),
    batch_size=st.integers(1, 40),
    accumulation_steps=st.integers(1, 5),
    length=st.integers(2, 9000),
)
def test_a_plan_uses_every_device_and_covers_every_token(
    work, chip, devices, batch_size, accumulation_steps, length
):
    work = replace(
        work, batch_size=batch_size, accumulation_steps=accumulation_steps, length=length
    )
    split = search.choose(work, replace(chip, devices=devices)).split
    assert split.mesh.size() == devices
    rows = split.micro_batches * split.rows * split.mesh.data * split.mesh.fsdp
    assert rows >= batch_size * accumulation_steps
    assert split.rows <= batch_size
    assert length <= split.length < length + devices**2


def test_the_weights_and_the_optimizer_are_counted_exactly(work):
    parameters = 8_030_261_248  # From the model's card.
    plan = search.choose(replace(work, mesh=MeshShape(fsdp=8)), hardware.named("h100", 8, None))
    assert plan.memory[:3] == (parameters * 4 / 8, parameters * 4 / 8, parameters * 8 / 8)


def test_memory_that_is_spare_is_spent_on_speed(work):
    work = replace(work.with_lora(16).in_dtype("bfloat16"), batch_size=8, length=2048)
    large, small = (search.choose(work, hardware.named("a100", 8, n * 2**30)) for n in (80, 6))
    assert (large.fits, small.fits) == (True, True)
    assert (large.split.mesh, large.split.keep_products) == (MeshShape(data=8), True)
    assert small.split.mesh.data == 1


@pytest.mark.parametrize(("name", "devices"), [("tpu-v3-8", None), ("t4", 2), ("h100", 1)])
def test_each_remedy_fits_and_needs_all_its_changes(work, name, devices):
    target = hardware.named(name, devices, None)
    assert not search.choose(work, target).fits
    *found, more_devices = advice.remedies(work, target)
    assert more_devices.plan.fits
    assert not search.choose(
        work, replace(target, devices=more_devices.plan.hardware.devices // 2)
    ).fits
    assert found
    for remedy in found:
        for left_out in None, *remedy.changes:
            changed = work
            for change in remedy.changes:
                changed = changed if change is left_out else change.apply(changed)
            assert search.choose(changed, target).fits == (left_out is None)


def test_8_bit_moments_are_offered_only_in_place_of_adamws_and_where_they_help(work):
    def offered(work, gibibytes):
        found = advice.remedies(work, hardware.named(None, 8, gibibytes * 2**30))
        return "--optimizer adamw_8bit" in [c.flags for remedy in found for c in remedy.changes]

    assert offered(work, 16)
    assert not offered(replace(work, slots=1), 14)
    assert not offered(work.with_lora(16).in_dtype("bfloat16"), 2.75)


@pytest.mark.parametrize(
    ("platform", "kind", "capability", "dtype", "kernel"),
    [
        ("cpu", "cpu", None, "float32", "blockwise"),
        ("gpu", "Tesla T4", "7.5", "float16", "blockwise"),
        ("gpu", "Tesla P100-PCIE-16GB", "6.0", "float32", "blockwise"),
        ("gpu", "NVIDIA L4", "8.9", "bfloat16", "cudnn"),
        ("gpu", "NVIDIA B200", "10.0", "bfloat16", "cudnn"),
        ("gpu", "AMD Instinct MI300X", "gfx942", "float32", "blockwise"),
        ("tpu", "TPU v2", None, "bfloat16", "blockwise"),
        ("tpu", "TPU v3", None, "bfloat16", "blockwise"),
        ("tpu", "TPU v5 lite", None, "bfloat16", "splash"),
        ("tpu", "TPU7x", None, "bfloat16", "splash"),
    ],
)
def test_the_type_and_the_kernel_follow_the_device(work, platform, kind, capability, dtype, kernel):
    device = types.SimpleNamespace(
        platform=platform, device_kind=kind, compute_capability=capability
    )
    chip = machine.like(device)
    assert (chip.default_dtype(True), chip.kernel("bfloat16", work.spec)) == (dtype, kernel)
    assert chip.kernel("float32", work.spec) == "blockwise"


@pytest.mark.parametrize(
    ("kind", "capability", "gigabytes"),
    [
        ("NVIDIA H100 80GB HBM3", "9.0", 450),
        ("NVIDIA A100-SXM4-40GB", "8.0", 300),
        ("NVIDIA H100 PCIe", "9.0", 32),
        ("NVIDIA A100 80GB PCIe", "8.0", 32),
        ("NVIDIA GeForce RTX 3090", "8.6", 32),
        ("NVIDIA L40S", "8.9", 32),
    ],
)
def test_only_gpus_that_are_known_to_have_nvlink_are_given_it(kind, capability, gigabytes):
    device = types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    assert machine.like(device).link == gigabytes * 1e9


def test_a_t4_is_given_no_more_than_cuda_reports():
    assert hardware.named("T4", None, None).memory <= 0.9 * 14.56 * 2**30


def test_a_model_on_an_accelerator_says_what_it_chose(llama, monkeypatch, caplog):
    keras.distribution.set_distribution(None)
    monkeypatch.setattr(machine, "this_machine", lambda *_: hardware.named("tpu-v3-8", None, None))
    assert kerasft.CausalLM.from_preset(llama).dtype_policy.name == "bfloat16"
    assert "in bfloat16, with blockwise attention" in caplog.text

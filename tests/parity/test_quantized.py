import re

import bitsandbytes.functional as bnb
import jax
import keras
import numpy as np
import pytest
import torch
from transformers.pytorch_utils import Conv1D

import kerasft
from kerasft.families import FAMILIES
from kerasft.ops.quantization import NF4
from tests import tiny
from tests.parity import peers
from tests.sampling import sampled

IDS = tiny.token_ids(2, 40)


@pytest.mark.parametrize("seed", range(3))
def test_nf4_is_that_of_bitsandbytes(seed):
    stored = np.random.default_rng(seed).standard_t(4, (96, 256)).astype(np.float32)
    packed, state = bnb.quantize_4bit(torch.tensor(stored), blocksize=64, quant_type="nf4")
    codes, scales = jax.jit(NF4().encode)(stored.T)
    np.testing.assert_array_equal(codes.T, packed.reshape(96, -1))
    expected = bnb.dequantize_4bit(packed, state).numpy()
    np.testing.assert_array_equal(NF4().decode(codes, scales, 256).T, expected)


def rounded_to_int8(peer):
    """Every matrix in the blocks but the small ones, by the largest magnitude of each 32 inputs."""
    small = r"(\.(gate|router|router\.proj|conv|conv1d|in_proj_(a|b|ba))|shared_expert_gate)$"
    for name, module in peer.named_modules():
        matrices = [
            p for n, p in module.named_parameters(recurse=False) if p.ndim > 1 and "bias" not in n
        ]
        if any(map(str.isdecimal, name.split("."))) and not re.search(small, name):
            for matrix in matrices:
                inputs_first = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
                for group in matrix.data.split(32, axis := -2 if inputs_first else -1):
                    largest = group.abs().amax(axis, True)
                    group.copy_((group * (1 / largest) * 127).round() * largest / 127)
    return peer


@pytest.mark.parametrize("name", sampled(FAMILIES, ["gpt2", "llama", "mixtral", "phi3"]))
def test_every_family_trains_on_an_int8_base(name, tmp_path):
    folder = peers.write(name, tmp_path / "base")
    model = kerasft.CausalLM.from_preset(folder, load_in_8bit=True)
    peers.assert_close(model(IDS), peers.logits(rounded_to_int8(peers.load(folder)), IDS), 1e-4)
    model.export_to_transformers(tmp_path / "decoded")
    floats, losses = kerasft.CausalLM.from_preset(tmp_path / "decoded"), []
    for each in model, floats:
        each.enable_lora(4)
        each.compile(keras.optimizers.SGD(0.1))
        losses.append(each.fit(IDS, epochs=3, verbose=0).history["loss"])
    assert losses[0][-1] < losses[0][0] - 0.02
    peers.assert_close(*losses, 1e-4)
    model.export_to_transformers(tmp_path / "merged")
    peers.assert_close(model(IDS), peers.logits(peers.load(tmp_path / "merged"), IDS), 1e-4)

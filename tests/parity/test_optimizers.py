"""Ten steps on stacked weights, against PyTorch optimizers that get each layer's on its own."""

import bitsandbytes
import numpy as np
import pytest
import torch
import transformers

import kerasft
from kerasft.optimizers import catalogue
from tests.optimizers import stacks

RATE, DECAY, CLIP = 1e-2, 0.1, 1.0


def adamw(groups):
    return [torch.optim.AdamW(groups, RATE)]


def adamw_8bit(groups):
    return [bitsandbytes.optim.AdamW8bit(groups, RATE, min_8bit_size=512)]


def lion(groups):
    return [bitsandbytes.optim.Lion32bit(groups, RATE)]


def trainers_adafactor(groups):
    options = {"scale_parameter": False, "relative_step": False}
    return [transformers.optimization.Adafactor(groups, RATE, **options)]


def torchs_adafactor(groups):
    """Its rate is relative to a weight's size, or to a floor. A high floor makes it absolute."""
    floor = 100
    groups = [group | {"weight_decay": group["weight_decay"] * floor} for group in groups]
    return [torch.optim.Adafactor(groups, RATE / floor, eps=(1e-15, floor))]


def muon(groups):
    matrices = [group for group in groups if group["kind"] in ("kernel", "lora_a")]
    others = [group for group in groups if group["kind"] not in ("kernel", "lora_a")]
    return [torch.optim.Muon(matrices, RATE, adjust_lr_fn="match_rms_adamw"), *adamw(others)]


def theirs(make):
    weights = stacks.weights()
    groups = [
        {
            "params": [torch.tensor(x, requires_grad=True) for x in stacks.pieces(w, w.value)],
            "weight_decay": 0.0 if w.name in ("scale", "bias") else DECAY,
            "kind": w.name,
        }
        for w in weights
    ]
    optimizers = make(groups)
    for step in stacks.gradients(weights):
        for weight, group, gradient in zip(weights, groups, step, strict=True):
            for tensor, piece in zip(group["params"], stacks.pieces(weight, gradient), strict=True):
                tensor.grad = torch.tensor(piece)
        norm = torch.nn.utils.clip_grad_norm_([p for g in groups for p in g["params"]], CLIP)
        assert norm > CLIP
        for optimizer in optimizers:
            optimizer.step()
    ends = (torch.stack(group["params"]).detach().numpy() for group in groups)
    return [end.reshape(w.shape) - w.numpy() for w, end in zip(weights, ends, strict=True)]


def ours(name):
    weights = stacks.weights()
    optimizer = catalogue.build(name, RATE, DECAY, CLIP)
    return stacks.train(optimizer, weights, stacks.gradients(weights))


def farthest(found, expected):
    """Of all the weights, the most that a change differs, as a share of that change."""
    print(distance := max(map(stacks.distance, found, expected)))
    return distance


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("adamw", adamw),
        ("lion", lion),
        ("adafactor", trainers_adafactor),
        ("adafactor", torchs_adafactor),
        ("muon", muon),
    ],
)
def test_ten_steps_are_pytorchs(name, make, monkeypatch):
    # PyTorch's Muon orthogonalises in bfloat16, whose rounding would hide a small mistake.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    assert farthest(ours(name), theirs(make)) < 1e-4


def test_muon_is_pytorchs_as_it_ships_up_to_bfloat16():
    assert farthest(ours("muon"), theirs(muon)) < 0.03


def test_8_bits_stay_as_near_to_adamw_as_bitsandbytes_does():
    found, exact, peer = ours("adamw_8bit"), theirs(adamw), theirs(adamw_8bit)
    assert farthest(found, exact) < min(0.03, farthest(peer, exact))


@pytest.mark.parametrize(("given", "decay_steps"), [(None, 8), (13, 13), (40, 40)])
def test_wsd_is_transformers_from_the_peak_on(given, decay_steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], 2.0)
    schedule = transformers.get_wsd_schedule(optimizer, 5, decay_steps, 45, min_lr_ratio=0.1)
    rate = kerasft.optimizers.Schedule("wsd", 2.0, 45, 5, end=0.2, decay_steps=given)
    expected = [2 * schedule.lr_lambdas[0](step) for step in range(5, 50)]
    np.testing.assert_allclose([rate(step) for step in range(5, 50)], expected, rtol=1e-5)

"""A model's weights under llama.cpp's names, and in its order of rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerasft.families.spec import Spec
from kerasft.formats.gguf.architectures import recurrence_of
from kerasft.formats.gguf.description import Description
from kerasft.modeling.paths import Role
from kerasft.modeling.settings import RecurrenceSettings

Values = NDArray[Any]


class Piece(NamedTuple):
    """One block's part of a weight, or all of one that is outside the blocks."""

    layer: str
    name: str
    role: Role
    block: int | None
    values: Values


class Tensor(NamedTuple):
    name: str
    values: Values
    # The others stay in float32: they are small, or llama.cpp has no other kernel for them.
    may_be_rounded: bool = False


def _within(path: str, **names: str) -> dict[str, str]:
    return {f"{path}/{ours}": theirs for ours, theirs in names.items()}


def _mlp(path: str, end: str = "") -> dict[str, str]:
    return {f"blocks/{path}/{name}": f"ffn_{name}{end}" for name in ("gate", "up", "down")}


_NAMES = {
    "token_embedding": "token_embd",
    "position_embedding": "position_embd",
    "final_norm": "output_norm",
    "head": "output",
    **_within("per_layer_embedding", vectors="per_layer_token_embd"),
    **_within("per_layer_embedding", projection="per_layer_model_proj"),
    **_within("per_layer_embedding", projection_norm="per_layer_proj_norm"),
    **_within("blocks", attention_norm="attn_norm", attention_output_norm="post_attention_norm"),
    **_within("blocks", mlp_norm="ffn_norm", mlp_output_norm="post_ffw_norm"),
    **_within("blocks", router="ffn_gate_inp", output_scale="layer_output_scale"),
    **_within("blocks", balance="exp_probs_b", dense_output_norm="post_ffw_norm_1"),
    **_within("blocks", experts_norm="pre_ffw_norm_2", experts_output_norm="post_ffw_norm_2"),
    **_within("blocks/attention", query="attn_q", key="attn_k", value="attn_v", qkv="attn_qkv"),
    **_within("blocks/attention", out="attn_output", query_norm="attn_q_norm"),
    **_within("blocks/attention", key_norm="attn_k_norm", key_down="attn_kv_a_mqa"),
    **_within("blocks/attention", query_down="attn_q_a", query_up="attn_q_b"),
    **_within("blocks/mixer", inputs="ssm_in", convolution="ssm_conv1d", out="ssm_out"),
    **_within("blocks/mixer", qkv="attn_qkv", gate="attn_gate", output_norm="ssm_norm"),
    **_within("blocks/mixer", rate="ssm_beta", step="ssm_alpha", rate_and_step="ssm_ba"),
    **_within("blocks/per_layer", gate="inp_gate", out="proj", output_norm="post_norm"),
    **_mlp("mlp"),
    **_mlp("experts", "_exps"),
    **_mlp("shared_expert", "_shexp"),
    "blocks/mlp/gate_up": "ffn_up",
    "blocks/shared_expert/share": "ffn_gate_inp_shexp",
}
_OF_LATENT = _within("blocks/attention", query_norm="attn_q_a_norm", key_norm="attn_kv_a_norm")
# These do not end in `.weight` or `.bias` as their role would have it.
_WHOLE_NAMES = {
    "blocks/attention/bias": "attn_sinks.weight",
    "blocks/router_scale/scale": "ffn_gate_inp.scale",
    "blocks/gate_scale/scale": "ffn_down_exps.scale",
    "blocks/mixer/decay/scale": "ssm_a",
    "blocks/mixer/decay/bias": "ssm_dt.bias",
    "blocks/mixer/skip/scale": "ssm_d",
}
_TABLES = "token_embedding", "head", "per_layer_embedding/vectors"
_CHOOSERS = "blocks/router", "blocks/shared_expert/share"


def tensors_of(piece: Piece, model: Description) -> Iterator[Tensor]:
    layer, role, spec = piece.layer, piece.role, model.spec
    names = _NAMES | (_OF_LATENT if spec.latent else {}) | {**model.architecture.names}
    values = piece.values.swapaxes(-1, -2) if role is Role.KERNEL else piece.values
    is_large = layer in _TABLES or (role is Role.KERNEL and layer not in _CHOOSERS)
    side = ("enc." if layer.startswith("encoder") else "dec.") * bool(spec.encoder)
    start = "" if piece.block is None else f"{side}blk.{piece.block}."
    end = ".bias" if piece.name == "bias" else ".weight"
    if parts := _divided(layer, values, spec):
        yield from (Tensor(start + name + end, part, is_large) for name, part in parts.items())
        return
    name = _WHOLE_NAMES.get(f"{layer}/{piece.name}") or names[layer] + end
    yield Tensor(start + name, _arranged(piece, values, model), is_large)
    if layer == "token_embedding" and spec.tied_head and model.architecture.needs_head:
        yield Tensor("output.weight", values, is_large)


def _divided(layer: str, values: Values, spec: Spec) -> dict[str, Values]:
    """The parts of a weight that llama.cpp holds as several."""
    if layer == "blocks/experts/gate_up":  # A gate's rows and the others alternate.
        return {"ffn_gate_exps": values[:, ::2], "ffn_up_exps": values[:, 1::2]}
    if layer == "blocks/attention/key_up" and spec.latent:
        by_head, size = values.reshape(spec.heads, -1, spec.latent.rank), spec.latent.value_dim
        return {"attn_k_b": by_head[:, :-size].swapaxes(1, 2), "attn_v_b": by_head[:, -size:]}
    if layer == "blocks/mixer/qkvz" and (sizes := recurrence_of(spec)):
        own = sizes.heads // sizes.groups * sizes.value_dim
        *inputs, gate = _ungrouped(values, sizes.groups, [sizes.key_dim] * 2 + [own] * 2)
        return {"attn_qkv": np.concatenate(inputs), "attn_gate": gate}
    return {}


def _ungrouped(values: Values, groups: int, sizes: list[int]) -> list[Values]:
    """Each group's rows are parts of those sizes. Gives each part, for all the groups."""
    rest = values.shape[1:]
    parts = np.split(values.reshape(groups, -1, *rest), np.cumsum(sizes[:-1]), axis=1)
    return [part.reshape(-1, *rest) for part in parts]


def _arranged(piece: Piece, values: Values, model: Description) -> Values:
    layer, spec = piece.layer.removeprefix("blocks/"), model.spec
    if layer.startswith("mixer/"):
        return _of_mixer(layer.removeprefix("mixer/"), piece.name, values, model)
    if piece.role is Role.NORM:
        is_last = layer == "final_norm" and spec.encoder
        scale = spec.encoder.output_scale if is_last and spec.encoder else 1
        return (values.astype(np.float32) + spec.norm_offset) * scale
    if layer == "attention/qkv" and spec.interleaved_qkv:
        sizes = [spec.heads // spec.kv_heads * spec.head_dim, spec.head_dim, spec.head_dim]
        return np.concatenate(_ungrouped(values, spec.kv_heads, sizes))
    if layer in ("attention/query", "attention/key") and model.architecture.adjacent_pairs:
        return _in_pairs(values, spec.head_dim, spec.head_dim)
    if spec.latent and not spec.latent.interleaved:
        if layer in ("attention/query", "attention/query_up"):
            return _in_pairs(values, spec.head_dim, spec.latent.rotary_dim)
        if layer == "attention/key_down":
            return _in_pairs(values, len(values), spec.latent.rotary_dim)
    if layer == "per_layer_embedding/vectors":
        return values[: spec.vocabulary_size]
    return values.ravel() if layer in ("shared_expert/share", "output_scale") else values


def _in_pairs(values: Values, head_dim: int, turning: int) -> Values:
    """Of each head's last rows, puts each beside the one that it turns with."""
    order = np.arange(len(values)).reshape(-1, head_dim)
    order[:, -turning:] = order[:, -turning:].reshape(len(order), 2, -1).mT.reshape(len(order), -1)
    return values[order.ravel()]


def _of_mixer(layer: str, name: str, values: Values, model: Description) -> Values:
    architecture, sizes = model.architecture.name, recurrence_of(model.spec)
    if layer == "convolution" and name == "taps":
        values = values.reshape(len(values), -1)
    if layer == "decay" and name == "scale":
        values = -np.exp(values.astype(np.float32))
    if sizes and architecture.startswith("qwen35") and layer != "output_norm":
        return _groups_in_turn(layer, values, sizes)
    if sizes and architecture.startswith("nemotron") and name == "scale":
        return values.reshape(sizes.groups, -1) if layer == "output_norm" else values[:, None]
    return values


def _groups_in_turn(layer: str, values: Values, sizes: RecurrenceSettings) -> Values:
    """Here a group's heads are neighbours. llama.cpp has each group's first, and then its next."""
    size = 1 if layer in ("rate", "step", "decay") else sizes.value_dim
    order = np.arange(sizes.heads * size).reshape(sizes.groups, -1, size).swapaxes(0, 1).ravel()
    if layer == "out":
        return values[:, order]
    before = len(values) - len(order)  # Those of queries and keys stay.
    return values[np.concatenate([np.arange(before), before + order])]

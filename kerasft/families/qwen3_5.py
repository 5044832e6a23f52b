"""Qwen3.5 and Qwen3-Next, with three blocks of Gated DeltaNet to each of gated attention."""

from dataclasses import replace

from kerasft.families import mixtures
from kerasft.families.common import BLOCK, Defaults, read_decoder, read_layer_types
from kerasft.families.config import Config
from kerasft.families.family import Family
from kerasft.families.spec import Spec
from kerasft.modeling.settings import ConvolutionSettings, DeltaNetSettings, RecurrenceSettings

_DENSE = Defaults(248320, 4096, 12288, 32, 16, 4, 256, 32768)
_SPARSE = _DENSE._replace(width=2048, depth=40, kv_heads=2)
_NEXT = _SPARSE._replace(vocabulary_size=151936, mlp_width=5632, depth=48)
_TYPES = ("full_attention", "linear_attention")


def _read(config: Config, defaults: Defaults = _DENSE, fused: bool = False) -> Spec:
    config.require_default("hidden_act", "silu")
    share = config.positive("partial_rotary_factor", 0.25)
    # For text, the axes of `mrope_section` all hold the same position.
    spec = read_decoder(config.replacing(partial_rotary_factor=share), defaults, True)
    period = config.size("full_attention_interval", 4)
    usual = [_TYPES[bool((block + 1) % period)] for block in range(spec.depth)]
    heads = config.size("linear_num_value_heads", 32)
    sizes = RecurrenceSettings(
        heads,
        config.divisor("linear_num_key_heads", 16, heads, "value heads"),
        config.size("linear_key_head_dim", 128),
        config.size("linear_value_head_dim", 128),
        ConvolutionSettings(config.size("linear_conv_kernel_dim", 4)),
        spec.norm_epsilon,
    )
    types = enumerate(read_layer_types(config, usual, _TYPES))
    return replace(
        spec,
        mixers={
            block: DeltaNetSettings(sizes, fused) for block, name in types if name == _TYPES[1]
        },
        attention_bias=config.get("attention_bias", False),
        key_norm="head",
        gated_attention=True,
        norm_offset=1.0,
    )


def _with_experts(config: Config, spec: Spec, experts: int, chosen: int, normalised: bool) -> Spec:
    width = config.size("moe_intermediate_size", 512)
    mixture = mixtures.read_mixture(config, experts, chosen, normalised, width)
    shared = config.size("shared_expert_intermediate_size", 512)
    return replace(spec, mixture=replace(mixture, shared_width=shared, gates_shared=True))


def _read_sparse(config: Config) -> Spec:
    return _with_experts(config, _read(config, _SPARSE), 256, 8, True)


def _read_next(config: Config) -> Spec:
    spec, normalised = _read(config, _NEXT, fused=True), config.get("norm_topk_prob", True)
    spec = _with_experts(config, spec, 512, 10, normalised)
    return mixtures.with_dense_blocks(spec, mixtures.qwen_dense_blocks(config, spec.depth))


def _modules(**inputs: str) -> dict[str, str]:
    names = inputs | {"convolution": "conv1d", "output_norm": "norm", "out": "out_proj"}
    own = {f"blocks/mixer/{ours}": f"{BLOCK}linear_attn.{name}" for ours, name in names.items()}
    return mixtures.WITHOUT_MLP | own | {"blocks/mixer/decay": BLOCK + "linear_attn"}


def _feed_forward(spec: Spec) -> dict[str, str]:
    share = {"blocks/shared_expert/share": BLOCK + "mlp.shared_expert_gate"}
    return mixtures.feed_forward_modules(spec, "shared_expert") | (share if spec.mixture else {})


QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    _read,
    "model.",
    _modules(qkv="in_proj_qkv", gate="in_proj_z", rate="in_proj_b", step="in_proj_a"),
    tensors={
        "blocks/mixer/convolution": {"taps": "weight"},
        "blocks/mixer/decay": {"scale": "A_log", "bias": "dt_bias"},
    },
    other_modules=_feed_forward,
    buffers=r"(^|\.)(visual|mtp)\.",
    renames={r"^model\.language_model\.": "model."},
    inside=("qwen3_5",),
    opens_alone=True,
    fits_float16=False,
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    read=_read_sparse,
    inside=("qwen3_5_moe",),
    stacks_experts=True,
    stacks_adapters=True,
)
QWEN3_NEXT = replace(
    QWEN3_5,
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    read=_read_next,
    modules=_modules(qkvz="in_proj_qkvz", rate_and_step="in_proj_ba"),
    inside=(),
)

"""On a mesh, a new token moves only its own states, and is the token that one device chooses."""

import jax
import keras
import pytest

import kerasft
from kerasft.backbones.placement import backbone_class
from kerasft.formats.quantizing import chosen
from kerasft.generation.decoding import Decoder
from kerasft.generation.sampling import Sampling, Stops
from kerasft.ops.quantization import named
from kerasft.planning import hardware
from tests import collectives, shapes, tiny
from tests.sampling import sampled

pytestmark = pytest.mark.slow

MESHES = {
    "fsdp": {"fsdp": 8},
    "tensor": {"tensor": 8},
    "sequence": {"sequence": 8},
    "with-data": {"data": 2, "fsdp": 2, "tensor": 2},
    "with-sequence": {"fsdp": 2, "tensor": 2, "sequence": 2},
}
ADAPTERS = {
    "lora": {},
    "dora": {"use_dora": True},
    "tables": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "tokens": {"trainable_token_indices": [5, 9]},
}
# A small vocabulary makes a row's logits no larger than its other states.
SMALLER = {"vocab_size": 4096, "num_hidden_layers": 2, "num_layers": 2, "n_layer": 2}
CONFIGS = {name: config | SMALLER for name, config in shapes.CONFIGS.items()}
CONFIGS["4-experts"] = CONFIGS["Mixtral-8x7B"] | {"num_local_experts": 4}


def outlined(config, distribution, quantize=None, adapter=None):
    """A backbone whose weights hold no values."""
    built = []

    def build():
        kind = backbone_class(config)
        built.append(
            backbone := kind(
                config, "bfloat16", hardware.CPU, quantize and named(chosen(None, quantize))
            )
        )
        if adapter:
            backbone.enable_lora(64, **ADAPTERS[adapter])

    with distribution.scope():
        jax.eval_shape(build)
    return built[0]


def assert_only_states_move(backbone, rows=8):
    traced = Decoder(backbone, backbone.new_language_head()).trace(rows, length=256, room=256)
    moved = collectives.largest(collectives.decoding_step(traced.lower().compile().as_text()))
    kernels = [layer.kernel for layer in backbone.projections() if layer.kernel.is_quantizable]
    widest = max(4096, *(max(kernel.full_shape[-2:]) for kernel in kernels))
    smallest_shard = min(kernel.full_shape[-2] * kernel.full_shape[-1] for kernel in kernels) // 8
    assert moved.values <= rows * widest < smallest_shard, moved.description


SHAPES_IN_CI = [
    ("Llama-3-8B", "with-sequence", None, "dora"),
    ("Gemma-2-2B", "fsdp", "nf4", None),  # Tied; and 8 does not divide its 36 blocks of scales.
    ("4-experts", "fsdp", "int8", None),
]
OTHER_SHAPES = [
    *(("Llama-3-8B", mesh, None, "lora") for mesh in MESHES),
    ("Llama-3-8B", "with-data", "int8", "tables"),
    ("Llama-3.2-1B", "with-sequence", "nf4", "tokens"),
    ("Llama-2-7B", "tensor", "nf4", None),  # 8 does not divide its MLP's 172 blocks.
    ("Mixtral-8x7B", "with-data", "nf4", "lora"),
    ("Mixtral-8x7B", "sequence", None, None),
    ("Qwen3-30B-A3B", "tensor", "nf4", None),
    ("Flan-T5-XL", "with-data", None, "lora"),
    ("Flan-T5-XL", "fsdp", "int8", "dora"),
    ("GPT-2", "with-sequence", None, None),
    ("Phi-3-mini", "with-data", None, "lora"),
    ("Falcon-7B", "with-data", "nf4", None),
]


@pytest.mark.parametrize("case", sampled(SHAPES_IN_CI + OTHER_SHAPES, SHAPES_IN_CI), ids=str)
def test_a_step_moves_no_weight_and_no_cache(case):
    name, mesh, *options = case
    assert_only_states_move(outlined(CONFIGS[name], kerasft.distribute(**MESHES[mesh]), *options))


@pytest.mark.exhaustive
def test_weights_stay_in_a_layout_of_the_users_own():
    distribution = kerasft.distribute(data=2, fsdp=4)
    distribution.layout_map["table"] = ("fsdp",)
    distribution.layout_map["mlp/up/kernel"] = (None, "data", "fsdp")
    distribution.layout_map["mlp/down/kernel"] = (None, "fsdp")
    assert_only_states_move(outlined(CONFIGS["Llama-3-8B"], distribution))


def test_a_stream_moves_no_weight_either(llama, monkeypatch):
    keras.distribution.set_distribution(kerasft.distribute(fsdp=8))
    generator, moved = kerasft.CausalLM.from_preset(llama).generator, []
    advance = generator._decoder._advance

    def watched(*arguments):
        moved.append(collectives.largest(advance.lower(*arguments).compile().as_text()))
        return advance(*arguments)

    monkeypatch.setattr(generator._decoder, "_advance", watched)
    assert len(list(generator.stream([5, 6], 3, Stops(), Sampling()))) == 3
    assert max(moved).values <= tiny.VOCABULARY


TOKENS_IN_CI = [("llama", "with-sequence", "nf4", "dora"), ("mixtral", "fsdp", None, None)]
OTHER_TOKENS = [
    ("mixtral", "fsdp", "int8", "lora"),
    ("t5", "with-data", None, None),
    *(("llama", mesh, "int8", "lora") for mesh in MESHES),
    ("llama", "with-data", None, "tables"),
    ("tied", "with-sequence", None, "tokens"),
    ("gpt2", "fsdp", "nf4", "dora"),
    ("mixtral", "with-sequence", None, "lora"),
    ("mixtral", "with-data", "nf4", "lora"),
    ("t5", "fsdp", "nf4", "lora"),
]


@pytest.mark.parametrize("case", sampled(TOKENS_IN_CI + OTHER_TOKENS, TOKENS_IN_CI), ids=str)
def test_the_draws_are_one_devices(case, request, tmp_path):
    name, mesh, quantize, adapter = case
    writers = {
        "tied": lambda: tiny.write_llama(tmp_path, tie_word_embeddings=True),
        "mixtral": lambda: tiny.write_mixtral(tmp_path),
    }
    source = writers[name]() if name in writers else request.getfixturevalue(name)
    prompts = [[5 + row, 9, 7] * (1 + row) for row in range(8)]

    def replies(**mesh):
        keras.distribution.set_distribution(kerasft.distribute(**mesh))
        task = kerasft.Seq2SeqLM if name == "t5" else kerasft.CausalLM
        model = task.from_preset(source, quantize=quantize)
        if adapter:
            model.enable_lora(8, **ADAPTERS[adapter])
            tiny.stir_adapter(model)
        sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed": 0}
        return model.generate(prompts, max_new_tokens=8, stop_token_ids=None, **sampling)

    assert replies(**MESHES[mesh]) == replies(devices=jax.devices()[:1])

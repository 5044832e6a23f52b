"""Every kind of input and output, against what the authors' PyTorch port gave. See `small.py`."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest

import kerasft
from kerasft.generation import codes
from kerasft.generation.prompts import read_prompts
from kerasft.generation.sampling import Sampling
from tests import snippets
from tests.sampling import sampled
from tests.unified_io import small

# For each modality: how many codes it has, of how many, and which of its values are stored.
OUTPUTS = {"picture": (1024, 64, 5, 9), "sound": (512, 32, 3, 5)}


def assert_close(found, name):
    np.testing.assert_allclose(found, small.port()[name], rtol=0, atol=1e-4)


def dataset(model, **batching):
    answer = {"role": "assistant", "content": small.ANSWER}
    rows = [{"messages": [*case.messages(), answer]} for case in small.CASES.values()]
    return kerasft.load_dataset(rows, model.tokenizer, shuffle=False, **batching)


def ids_for(model, modality, messages):
    (prompt,), _ = read_prompts(messages, model.tokenizer, model.backbone.spec)
    return codes.asking_for(modality, prompt), prompt


def test_text_from_every_kind_of_input(model):
    batch = dataset(model, packing=False, batch_size=len(small.CASES)).batch(0)
    logits, length = model(batch), len(small.port()["answer"])
    for row, name in enumerate(small.CASES):
        assert batch.target_ids[row, :length].tolist() == small.port()["answer"].tolist()
        assert_close(logits[row, :length, ::8], f"{name}/logits")


@pytest.mark.exhaustive
def test_packed_examples_have_the_ports_loss(model):
    data = dataset(model, max_length=1408)
    assert data.batch(0).encoder.senses.frames[0].mask.shape[1] > 576
    expected = np.mean([small.port()[f"{name}/loss"] for name in small.CASES])
    assert model.evaluate(data, return_dict=True, verbose=0)["loss"] == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("names", [small.CASES], ids=["all"])
@pytest.mark.exhaustive
def test_greedy_replies(model, names):
    replies = model.generate([small.CASES[name].messages() for name in names], max_new_tokens=8)
    assert replies == [model.tokenizer.decode(small.port()[f"{name}/reply"]) for name in names]


@pytest.mark.parametrize("modality", OUTPUTS)
@pytest.mark.slow
def test_the_logits_of_codes(model, modality):
    writer, (count, size, _, _) = codes.CodeWriter(model.backbone), OUTPUTS[modality]
    ids, _held = ids_for(model, modality, small.CASES["small picture"].messages())

    def logits_of(values, inputs, tokens):
        def step(caches, given):
            return writer.step(scope, modality, inputs[1], *given, caches)[::-1]

        scope = model.backbone.scope(values)
        return jax.lax.scan(step, writer.start(scope, inputs, count), (jnp.arange(count), tokens))[
            1
        ]

    tokens = np.array([0, *small.codes(count, size)[:-1] + 2])
    logits = jax.jit(logits_of)(model.backbone.values(), codes.padded([ids]), tokens)
    assert_close(logits[::15, 0], f"{modality}/logits")


@pytest.mark.parametrize("modality", OUTPUTS)
def test_the_vqgans_decoders(model, modality):
    count, size, step, _ = OUTPUTS[modality]
    decoded = model._writer.decode(modality, small.codes(count, size) + 2)
    assert_close(decoded[::step, ::step], f"{modality}/decoded")


@pytest.mark.slow
def test_a_picture_that_is_drawn_with_guidance(model):
    prompts = [
        ids_for(model, "picture", text)[0]
        for text in (small.QUESTION, "An image of a random picture.")
    ]
    pixels = model._writer.decode(
        "picture", model._writer.write("picture", prompts, Sampling(), 10)
    )
    assert_close(pixels[::9, ::9], "picture/made")
    drawn = np.asarray(model.generate_image(small.QUESTION, temperature=0))
    np.testing.assert_array_equal(drawn, np.rint(255 * pixels))
    assert np.any(drawn != model.generate_image(small.QUESTION, temperature=0, guidance_scale=1))


@pytest.mark.slow
def test_a_sound_that_is_made(model):
    made = model.generate_audio(
        small.QUESTION, temperature=0, vocoder=lambda spectrogram: spectrogram
    )
    assert_close(made[::5, ::5], "sound/made")


MESHES = [{"data": 2, "tensor": 2, "sequence": 2}, {"tensor": 8}, {"fsdp": 4, "sequence": 2}]


@pytest.mark.parametrize("mesh", MESHES, ids=str)
@pytest.mark.exhaustive
def test_any_mesh_gives_the_same(checkpoint, saved, mesh):
    keras.distribution.set_distribution(kerasft.distribute(**mesh))
    model = kerasft.Seq2SeqLM.from_preset(checkpoint, tokenizer=saved)
    test_packed_examples_have_the_ports_loss(model)
    test_greedy_replies(model, ["everything", "text"])
    test_a_sound_that_is_made(model)
    test_a_picture_that_is_drawn_with_guidance(model)


@pytest.mark.parametrize("dtype", sampled(["bfloat16", "float32"], ["bfloat16"]))
@pytest.mark.slow
def test_the_example_answers_from_a_bfloat16_checkpoint_on_eight_devices(
    checkpoint, saved, tmp_path, monkeypatch, capsys, dtype
):
    assert {x.dtype.name for x in kerasft.formats.read_t5x(checkpoint).shapes.values()} == {
        "bfloat16"
    }
    small.picture(*small.CASES["small picture"].pictures[0]).save(tmp_path / "cat.png")
    words = checkpoint, saved / "tokenizer.model", "cat.png", small.QUESTION, f"--dtype={dtype}"
    monkeypatch.setattr("sys.argv", ["unified_io.py", *map(str, words), "--max-new-tokens=8"])
    code = (snippets.ROOT / "examples" / "unified_io.py").read_text()
    model = snippets.run_python(code, tmp_path)["model"]
    assert (
        capsys.readouterr().out
        == model.tokenizer.decode(small.port()["small picture/reply"]) + "\n"
    )
    assert {weight.dtype for weight in model.weights} == {dtype}
    kernel = model.backbone.picture_tower.patches.kernel.value
    assert [shard.data.size for shard in kernel.addressable_shards] == [kernel.size // 8] * 8

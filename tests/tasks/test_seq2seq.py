"""An encoder-decoder against itself. tests/parity/test_t5.py compares it with transformers."""

import json

import jax
import keras
import numpy as np
import pytest

import kerasft
from kerasft.cli import main
from kerasft.formats.preset import Preset
from tests import small_run, tiny, tiny_t5

PROMPTS = [[5, 6, 1], [*range(3, 80), 1], [9, 1]]


def trained(source, mesh=None, quantize=None, **batching):
    """With dropout and noise, which no mesh may change either."""
    devices = jax.devices()[: 8 if mesh else 1]
    keras.distribution.set_distribution(kerasft.distribute(**mesh or {}, devices=devices))
    model = kerasft.Seq2SeqLM.from_preset(source, quantize=quantize)
    data = kerasft.load_dataset(tiny.pairs(30), model.tokenizer, max_length=64, **batching)
    if quantize:
        model.enable_lora(2)
    model.compile(keras.optimizers.SGD(0.1), neftune_noise_alpha=2)
    losses = model.fit(data, epochs=2, verbose=0).history["loss"]
    replies = model.generate(PROMPTS, max_new_tokens=5)
    return losses, replies, np.concatenate([w.numpy().ravel() for w in model.trainable_weights])


@pytest.mark.parametrize(
    ("mesh", "quantize"),
    [
        ({"data": 2, "fsdp": 2, "tensor": 2}, None),
        pytest.param({"tensor": 8}, "int8", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_eight_devices_learn_and_reply_as_one_does(t5, mesh, quantize):
    found = trained(t5, mesh, quantize, batch_size=1, gradient_accumulation_steps=3)
    expected = trained(t5, None, quantize, batch_size=3)
    assert found[0] == pytest.approx(expected[0], abs=1e-5)
    assert found[1] == expected[1]
    np.testing.assert_allclose(found[2], expected[2], atol=2e-5)


@pytest.mark.slow
def test_packing_changes_neither_the_loss_nor_the_update(tmp_path):
    source, results = tiny_t5.write(tmp_path, dropout_rate=0.0), []
    for packing in True, False:
        model = kerasft.Seq2SeqLM.from_preset(source)
        data = kerasft.load_dataset(
            tiny.pairs(12), model.tokenizer, max_length=100, batch_size=12, packing=packing
        )
        assert (
            ((data.batch(0).positions == 0) & data.batch(0).padding_mask).sum(1).max() > 1
        ) == packing
        model.compile(keras.optimizers.SGD(1.0))
        logs = model.train_on_batch(data.batch(0), return_dict=True)
        assert logs["tokens"] == data.tokens
        results.append({"loss": logs["loss"]} | tiny.snapshot(model.weights))
    for name, values in results[0].items():
        np.testing.assert_allclose(values, results[1][name], atol=1e-5)


def test_cached_replies_are_those_of_the_whole_model_and_of_its_file(t5, tmp_path):
    model = kerasft.Seq2SeqLM.from_preset(t5)
    model.enable_lora(2)
    replies = tiny.stir_adapter(model).generate(PROMPTS, max_length=64, stop_token_ids=None)
    source = np.array([prompt + [0] * (78 - len(prompt)) for prompt in PROMPTS])
    inputs = {"encoder_token_ids": source, "encoder_padding_mask": source > 0}
    inputs["decoder_token_ids"] = [[0, *reply[:-1]] for reply in replies]
    logits = model(inputs)
    assert logits.argmax(-1).tolist() == replies
    assert len({tuple(reply) for reply in replies}) == 3
    model.save(tmp_path / "t5.keras")
    loaded = keras.saving.load_model(tmp_path / "t5.keras")
    np.testing.assert_array_equal(loaded(inputs), logits)
    assert loaded.tokenizer.encode("the cat") == [4, 5, 1]


@pytest.mark.slow
def test_the_commands_train_resume_exactly_and_reply(t5, tmp_path, capsys):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(20))
    words = [f"--model={t5}", f"--data={data}", "--max-length=32", "--batch-size=2"]
    assert main(["inspect", *words]) == 0
    assert "</s>⟦ " in capsys.readouterr().out
    assert main(["plan", *words, "--hardware=tpu-v5e-8", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["mesh"]["sequence"], plan["attention"]) == (1, "blockwise")
    sft = ["sft", *words, "--lora-r=2", "--lora-target-modules=v", "--scheduler=constant"]
    sft += ["--learning-rate=0.02", "--samples=0"]
    for name, steps in ("whole", 9), ("cut", 4), ("cut", 9):
        assert main([*sft, f"--max-steps={steps}", f"--output-dir={tmp_path / name}"]) == 0
    whole, cut = (tmp_path / name for name in ("whole", "cut"))
    assert small_run.learned(cut) == small_run.learned(whole)
    np.testing.assert_equal(
        *(tiny.read_tensors(run / "model", "adapter_model.safetensors") for run in (whole, cut))
    )
    assert "AutoPeftModelForSeq2SeqLM" in (cut / "model" / "README.md").read_text()
    capsys.readouterr()
    assert main(["generate", f"--model={cut}", "the cat", "--max-new-tokens=4"]) == 0
    model = kerasft.Seq2SeqLM.from_preset(whole)
    ids = [token for token in model.generate([4, 5, 1], max_new_tokens=4) if token != 1]
    assert capsys.readouterr().out == model.tokenizer.decode(ids) + "\n"


@pytest.mark.parametrize(
    ("words", "subject"),
    [
        ("dpo", "`kerasft dpo`"),
        ("pretrain", "`kerasft pretrain`"),
        ("sft --mesh sequence=2", "A mesh with sequence=2"),
        ("sft --chat-template default", "--chat-template"),
        ("sft --lora-r 2 --add-tokens {", "trainable_token_indices)"),
        ("plan --loss-type ipo", "`kerasft dpo`"),
        ("grpo --reward json", "`kerasft grpo`"),
        ("classify", "`kerasft classify`"),
        ("chat", "A chat"),
    ],
)
def test_a_command_names_what_does_not_apply(t5, tmp_path, words, subject, capsys):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(2))
    more = [f"--data={data}", f"--output-dir={tmp_path / 'run'}"] * (words != "chat")
    assert main([*words.split(), f"--model={t5}", *more]) == 2
    assert f"{subject} does not apply to an encoder-decoder" in capsys.readouterr().err


def test_mistakes_in_python_are_named(t5, llama, tmp_path):
    model = kerasft.Seq2SeqLM.from_preset(t5)
    other = kerasft.load_dataset(tiny.pairs(2), Preset(llama).tokenizer)
    mistakes = {
        "kerasft.Seq2SeqLM.from_preset": lambda: kerasft.CausalLM.from_preset(t5),
        "kerasft.CausalLM.from_preset": lambda: kerasft.Seq2SeqLM.from_preset(llama),
        "has its own tokenizer": lambda: kerasft.Seq2SeqLM.from_preset(t5, tokenizer=t5),
        "encoder_token_ids and decoder_token_ids": lambda: model([[4, 5]]),
        "Received: 101": lambda: model({"encoder_token_ids": [[101]], "decoder_token_ids": [[0]]}),
        "modules_to_save with": lambda: model.enable_lora(2, modules_to_save="shared"),
        "tokens' rows": lambda: model.enable_lora(2, trainable_token_indices=[5]),
        "a token in each": lambda: model(tiny_t5.inputs(encoder_length=0)),
        "DPO does not apply": lambda: model.compile(loss=kerasft.losses.DPO()),
        "another kind of model": lambda: model.evaluate(other),
        "this model is a t5": lambda: model.save_to_preset(tmp_path / "preset"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(kerasft.InputError, match=message):
            mistake()


def test_copies_of_the_embedding_must_be_equal(tmp_path):
    tensors = tiny.read_tensors(tiny_t5.write(tmp_path))
    table = tensors.pop("shared.weight")
    copies = {f"{side}.embed_tokens.weight": table.copy() for side in ("encoder", "decoder")}
    tiny.write_tensors(tmp_path, tensors | copies)
    loaded = kerasft.Seq2SeqLM.from_preset(tmp_path).backbone.token_embedding.table
    np.testing.assert_array_equal(loaded, table)
    copies["decoder.embed_tokens.weight"][3, 3] += 1
    tiny.write_tensors(tmp_path, tensors | copies)
    with pytest.raises(kerasft.InputError, match="decoder.embed_tokens.weight in .* differs"):
        kerasft.Seq2SeqLM.from_preset(tmp_path)

"""Rows with pictures or sound, and what a Unified-IO 2 learns from them."""

import gc
import json

import jax
import keras
import numpy as np
import pytest
import soundfile
from PIL import Image

import kerasft
from kerasft.cli import main
from kerasft.formats.preset import Preset
from tests import small_run, tiny
from tests.unified_io import small

ASKED = {"prompt": "what is in"}
# The prompts are alike, so only the picture or the sound tells the answer.
ROWS = [
    ASKED | {"image": "red.png", "completion": "red"},
    ASKED | {"image": "blue.png", "completion": "blue"},
    ASKED | {"audio": "low.wav", "completion": "low"},
    ASKED | {"audio": "high.wav", "completion": "high"},
]


@pytest.fixture
def folder(tmp_path):
    for colour in "red", "blue":
        Image.new("RGB", (96, 12), colour).save(tmp_path / f"{colour}.png")
    for name, hertz in ("low", 200), ("high", 5000):
        samples = 0.5 * np.sin(2 * np.pi * hertz * np.arange(8000) / 16_000)
        soundfile.write(tmp_path / f"{name}.wav", samples, 16_000)
    tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    return tmp_path


@pytest.fixture
def load(saved, folder):
    tokenizer = Preset(saved).tokenizer
    return lambda rows, **options: kerasft.load_dataset(
        tiny.write_rows(folder / "other.jsonl", rows), tokenizer, **options
    )


def chat(*parts):
    user = {"role": "user", "content": [*parts, {"type": "text", "text": "what is in"}]}
    return {"messages": [user, {"role": "assistant", "content": "red"}]}


def test_columns_and_parts_give_the_same_batch(load):
    files = {"image": "red.png", "audio": "low.wav"}
    parts = [{"type": kind, kind: name} for kind, name in files.items()]
    spellings = [
        ASKED | files | {"completion": "red"},
        {
            "prompt": "<image>\nwhat is in",
            "completion": "red",
            "images": ["red.png"],
            "audio": "low.wav",
        },
        chat(*parts[::-1]),
        chat({"type": "image"}, {"type": "audio"}) | files,
        chat(parts[0]) | {"audio_path": "low.wav"},
    ]
    datasets = [load([row]) for row in spellings]
    gc.collect()
    first, *others = (data.batch(0) for data in datasets)
    # The picture's middle 48 rows hold the middles of 3 rows of patches; and half a second, of 2.
    assert (first.encoder.senses.sources > 0).sum() == 3 * 24 + 2 * 8
    for other, data in zip(others, datasets[1:], strict=True):
        jax.tree.map(np.testing.assert_array_equal, other, first)
        assert "not used" not in data.summary()


def test_a_cut_takes_text_and_never_a_picture(load):
    row = ROWS[0] | {"prompt": "the cat " * 9}
    data = load([row], max_length=72 + 3)
    read = data.batch(0).encoder
    assert (read.senses.sources > 0).sum() == 72
    assert read.token_ids[0, 72:75].tolist() == [
        small.port()["prompt"][0],
        small.port()["answer"][0],
        1,
    ]
    for length in 40, 72 + 1:
        with pytest.raises(
            kerasft.InputError, match=f"no room for its text within {length} tokens"
        ):
            load([row], max_length=length)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (ROWS[0] | {"image": ["red.png"] * 6}, {}, "line 1: this prompt has 6 pictures"),
        (ROWS[2] | {"audio": ["low.wav", "high.wav"]}, {}, "and 2 sounds"),
        (ROWS[2] | {"audio": "long.wav"}, {}, "long.wav lasts 23.0 seconds.\nExpected up to 20.4"),
        (ROWS[0] | {"image": "thin.png"}, {}, "thin.png is 999 by 2 pixels"),
        (ROWS[0] | {"video": "a.mp4"}, {}, '"video", which this model is not given'),
        (chat({"type": "audio"}), {}, "0 sounds, and its messages have places for 1"),
        (ROWS[2], {"streaming": True}, "without streaming"),
    ],
)
def test_what_the_model_cannot_take_is_refused(load, folder, row, options, message):
    soundfile.write(folder / "long.wav", np.zeros(23 * 8000), 8000)
    Image.new("RGB", (999, 2)).save(folder / "thin.png")
    with pytest.raises(kerasft.InputError, match=message):
        load([row], **options)


def test_another_model_refuses_sound(t5, folder):
    for row, message in (
        (ROWS[2], "not given"),
        (chat({"type": "audio", "audio": "a.wav"}), "is a sound"),
    ):
        with pytest.raises(kerasft.InputError, match=message):
            kerasft.load_dataset([row], Preset(t5).tokenizer)


def tuned(saved, folder, epochs, **batching):
    model = kerasft.Seq2SeqLM.from_preset(saved)
    data = kerasft.load_dataset(folder / "rows.jsonl", model.tokenizer, packing=False, **batching)
    model.compile(keras.optimizers.Adam(0.01) if epochs > 2 else keras.optimizers.SGD(0.1))
    return model, model.fit(data, epochs=epochs, verbose=0).history["loss"]


@pytest.mark.exhaustive
def test_it_learns_answers_that_only_the_picture_or_the_sound_gives(saved, folder):
    model, losses = tuned(saved, folder, 60, batch_size=4)
    # A reply has two tokens, so to confuse one pair of rows would cost log(2) / 4.
    assert losses[-1] < 0.1
    parts = [
        [{"type": k, k: folder / row[k]} for k in ("image", "audio") if k in row] for row in ROWS
    ]
    replies = model.generate([chat(*own)["messages"][:1] for own in parts], max_new_tokens=3)
    assert replies == [row["completion"] for row in ROWS]


@pytest.mark.slow
def test_a_step_lowers_the_loss_and_changes_only_what_text_depends_on(saved, folder):
    model, losses = tuned(saved, folder, 2, batch_size=4)
    assert losses[1] < losses[0]
    frozen = {weight.key.partition("/")[0] for weight in model.non_trainable_weights}
    parts = "tower", "decoder", "codes", "reply"
    assert frozen == {f"{modality}_{part}" for modality in ("picture", "sound") for part in parts}
    changed = {weight.key.partition("/")[0] for weight in model.origin.not_in_source(model.weights)}
    assert changed == {
        *("token_embedding", "prompt_embedding", "picture_embedding", "sound_embedding"),
        *("encoder", "encoder_norm", "reply_embedding", "blocks", "final_norm"),
    }


@pytest.mark.exhaustive
def test_eight_devices_learn_as_one_does(saved, folder):
    tiny.write_rows(folder / "rows.jsonl", [*ROWS, ROWS[0] | {"image": ["red.png", "blue.png"]}])
    expected, losses = tuned(saved, folder, 2, batch_size=6)
    keras.distribution.set_distribution(kerasft.distribute(fsdp=2, tensor=2, sequence=2))
    found, theirs = tuned(saved, folder, 2, batch_size=2, gradient_accumulation_steps=3)
    assert theirs == pytest.approx(losses, abs=1e-5)
    for one, other in zip(found.trainable_weights, expected.trainable_weights, strict=True):
        np.testing.assert_allclose(one.numpy(), other.numpy(), atol=2e-5, err_msg=one.key)


@pytest.mark.parametrize(
    "flags", [["--lora-r=2", "--load-in-8bit"], ["--frozen-blocks=1"]], ids=str
)
@pytest.mark.exhaustive
def test_the_commands_tune_a_t5x_checkpoint_resume_and_reply(
    checkpoint, saved, folder, capsys, flags
):
    words = [f"--model={checkpoint}", f"--tokenizer={saved}", f"--data={folder / 'rows.jsonl'}"]
    assert main(["inspect", *words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[2])["pictures"] == [
        str(folder / "low.wav")
    ]
    sft = ["sft", *words, *flags, "--scheduler=constant", "--learning-rate=0.02", "--samples=4"]
    for name, steps in ("whole", 4), ("cut", 2), ("cut", 4):
        assert main([*sft, f"--max-steps={steps}", f"--output-dir={folder / name}"]) == 0
    assert small_run.learned(folder / "cut") == small_run.learned(folder / "whole")
    assert (folder / "whole" / "report.html").read_text().count("data:image/jpeg") == 4
    capsys.readouterr()
    asking = [f"--model={folder / 'cut'}", "--max-new-tokens=3"]
    assert main(["predict", *asking, words[2]]) == 0
    replies = capsys.readouterr().out.splitlines()
    assert main(["generate", *asking, "--audio", str(folder / "low.wav"), "what is in"]) == 0
    assert capsys.readouterr().out == replies[2] + "\n"
    tuned = kerasft.Seq2SeqLM.from_preset(folder / "cut")
    data = kerasft.load_dataset(folder / "rows.jsonl", tuned.tokenizer)
    tuned.save(folder / "tuned.keras")
    np.testing.assert_array_equal(
        keras.saving.load_model(folder / "tuned.keras")(data.batch(0)), tuned(data.batch(0))
    )
    assert (
        tuned.evaluate(data, return_dict=True)["loss"]
        < small_run.learned(folder / "cut")[0]["loss"]
    )

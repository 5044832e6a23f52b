"""`generate` and `chat` with pictures and sound, `plan`, and what is refused."""

import io
import json
import sys

import numpy as np
import pytest
import soundfile
from PIL import Image

import kerasft
from kerasft.cli import main, replying
from tests import tiny_vision
from tests.unified_io import small


@pytest.fixture
def run(saved, model, tmp_path, monkeypatch, capsys):
    """Its folder has the files of the case `everything`, and its model is not loaded again."""
    case = small.CASES["everything"]
    for name, size in zip("ab", case.pictures, strict=True):
        small.picture(*size).save(tmp_path / f"{name}.png")
    soundfile.write(tmp_path / "c.wav", small.sound(case.seconds), 16_000, "FLOAT")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(replying.Setup, "load_model", lambda _: model)

    def command(name, *words, typed="", source=saved, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        found, said = main([name, f"--model={source}", *words]), capsys.readouterr()
        assert found == status, said.err
        return said.err if status else said.out

    return command


def test_generate_and_chat_give_the_ports_reply(run, model):
    flags = "--max-new-tokens=8", "--audio", "c.wav", "--image", "a.png", "--image", "b.png"
    reply = model.tokenizer.decode(small.port()["everything/reply"]) + "\n"
    assert run("generate", *flags, small.QUESTION) == reply
    assert run("chat", *flags, typed=f"{small.QUESTION}\n" * 2) == reply * 2


@pytest.mark.exhaustive
def test_a_png_is_the_picture_that_python_gives(run, model):
    assert run("generate", "--output=cat.png", "--seed=3", "a cat") == "cat.png\n"
    drawn = np.asarray(Image.open("cat.png"))
    np.testing.assert_array_equal(
        drawn, model.generate_image("a cat", seed=3, temperature=1, top_p=0.9)
    )
    assert np.any(drawn != model.generate_image("a cat", seed=4))


@pytest.mark.slow
def test_a_wav_is_the_sound_that_python_gives(run, model):
    assert run("chat", "--output=cat.wav", "--temperature=0", typed="a cat\n") == "cat.wav\n"
    (samples, rate), expected = (
        soundfile.read("cat.wav"),
        model.generate_audio("a cat", temperature=0),
    )
    assert (rate, len(samples)) == (16_000, 65_280)
    assert samples.std() > 1e-3
    np.testing.assert_allclose(samples, expected, atol=2**-15)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", "hi", "--image=none.png"], "none.png"),
        (["generate", "hi", "--image=c.wav"], "c.wav is not a picture"),
        (["chat", "--audio=a.png"], "a.png is not a sound"),
        (["generate", "hi", "--output=cat.jpg"], "must end in .png"),
        (["generate", "hi", "--output=none/cat.png"], "in a folder that exists"),
        (["generate", "hi", "ho", "--output=cat.png"], "Give one prompt, not 2"),
        (
            ["generate", "hi", "--output=cat.png", "--max-new-tokens=9"],
            "--max-new-tokens is for text",
        ),
        (["chat", "--system=hi"], "no system prompt"),
    ],
)
def test_a_mistake_is_found_before_the_weights_are_read(run, monkeypatch, words, message):
    monkeypatch.delattr(replying.Setup, "load_model")
    assert message in run(*words, status=2)


@pytest.mark.slow
def test_a_decoder_gets_its_pictures_with_a_chats_first_turn(run, tmp_path, monkeypatch):
    source = tiny_vision.write("idefics3", tmp_path / "sees")
    model = kerasft.CausalLM.from_preset(source)
    monkeypatch.setattr(replying.Setup, "load_model", lambda _: model)
    asked = tiny_vision.asking(tmp_path / "a.png", tmp_path / "b.png", "the cat")
    first = model.generate([asked], max_new_tokens=4)
    later = [{"role": "assistant", "content": first}, {"role": "user", "content": "a dog"}]
    second = model.generate([asked, *later], max_new_tokens=4)
    assert first != model.generate("the cat", max_new_tokens=4)
    flags = "--max-new-tokens=4", "--json", "--image=a.png", "--image=b.png"
    said = run("generate", *flags, "the cat", source=source)
    said += run("chat", *flags, typed="the cat\na dog\n/clear\nthe cat\n", source=source)
    assert [json.loads(line)["reply"] for line in said.splitlines()] == [
        first,
        first,
        second,
        first,
    ]
    assert "--audio is for Unified-IO 2" in run("chat", "--audio=c.wav", source=source, status=2)


@pytest.mark.parametrize("flag", ["--image=a.png", "--audio=c.wav", "--output=cat.png"])
def test_a_model_of_text_refuses_each_flag(run, llama, flag):
    said = run("generate", "hi", flag, source=llama, status=2)
    assert flag.partition("=")[0] in said
    assert "llama model" in said


def test_python_refuses_what_does_not_apply(model, t5, tmp_path):
    for call, message in [
        (
            lambda: kerasft.Seq2SeqLM.from_preset(t5).generate_image("a"),
            "t5 model writes only text",
        ),
        (lambda: model.generate_image(["a", "b"]), "from one prompt. Received: 2"),
        (lambda: model.generate_audio("a", max_new_tokens=5), "max_new_tokens does not apply"),
        (lambda: model.generate_image("a", guidance_scale=-1), "guidance_scale must be"),
        (lambda: model.tokenizer.configure_pictures(size=9), "no setting for size"),
        (lambda: model.export_to_gguf(tmp_path / "a.gguf"), "unified_io_2"),
        (lambda: model.save_to_preset(tmp_path / "preset"), "unified_io_2"),
    ]:
        with pytest.raises(kerasft.InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("size", "hardware", "parameters"),
    [
        ("large", "h100", 1_027_944_727),
        ("XL", "tpu-v5e-8", 3_122_764_055),
        ("XXL", "tpu-v4-32", 6_811_524_951),
    ],
)
def test_plan_counts_what_the_port_has_without_its_vqgans_encoders(
    run, tmp_path, size, hardware, parameters
):
    (tmp_path / "config.json").write_text(json.dumps(small.released(size)))
    said = run("plan", f"--hardware={hardware}", source=tmp_path)
    assert f" of {parameters:,} parameters train" in said
    assert said.endswith("It fits.\n")

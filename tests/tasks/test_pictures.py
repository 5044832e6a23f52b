"""Vision-language models learn the same from pictures, however their work is arranged."""

import json
import re
import shutil

import jax
import keras
import numpy as np
import pytest

import kerasft
from kerasft.cli import main
from kerasft.generation.generator import Memory
from kerasft.generation.prompts import read_prompts
from kerasft.generation.sampling import Sampling
from tests import tiny, tiny_vision
from tests.tiny_vision import asking, picture

TOWERS = {"gemma3": "vision_tower", "gemma4": "vision_tower", "idefics3": "vision_model"}
ROWS = tiny_vision.chats(6)


def sampled(*in_ci):
    """CI takes those families, and `make test-exhaustive` the rest."""
    marks = {name: () if name in in_ci else pytest.mark.exhaustive for name in tiny_vision.CONFIGS}
    cases = [pytest.param(name, marks=mark) for name, mark in marks.items()]
    return pytest.mark.parametrize("name", cases)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return lambda name: (
        root / name if (root / name).exists() else tiny_vision.write(name, root / name)
    )


def adapted(folder, **options):
    model = kerasft.CausalLM.from_preset(folder, **options)
    model.enable_lora(2, target_modules=["q_proj", TOWERS.get(folder.name, "visual")])
    return tiny.stir_adapter(model)


def one_step(model, rows=ROWS, loss=None, shares=False, **options):
    """Its loss, and the weights after it."""
    model.compile(keras.optimizers.SGD(1.0), loss, share_prefixes=shares)
    data = kerasft.load_dataset(rows, model.tokenizer, **options)
    assert len(data) == 1
    before = tiny.snapshot(model.trainable_weights)
    logs = model.fit(data, verbose=0).history
    after = tiny.snapshot(model.trainable_weights)
    assert all(np.abs(after[key] - before[key]).max() > 0 for key in after)
    return logs["loss"][0], after


def assert_same(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-5)
    for key, values in expected[1].items():
        np.testing.assert_allclose(found[1][key], values, atol=2e-5, err_msg=key)


@pytest.mark.slow
@sampled("gemma3", "qwen3_vl")
def test_packed_on_eight_devices_equals_unpacked_on_one(name, folders):
    expected = one_step(adapted(folders(name)), packing=False, batch_size=6)
    keras.distribution.set_distribution(kerasft.distribute(fsdp=2, tensor=2, sequence=2))
    found = one_step(adapted(folders(name)), max_length=400, batch_size=2)
    assert_same(found, expected)


@pytest.mark.slow
@sampled("qwen3_vl")
def test_preferences_that_share_their_pictures_learn_the_same(name, folders, caplog):
    long = asking(picture(1, 40, 30), "the cat sat on a red mat and", picture(2))
    rows = [row | {"prompt": [long]} for row in tiny.preferences(2)]
    rows.append(rows[0] | {"prompt": [asking(picture(3, 40, 30), "the cat")]})
    found = []
    for shares in False, True:
        model = adapted(folders(name))
        found.append(one_step(model, rows, kerasft.losses.DPO(), shares, batch_size=3))
    assert ("computed once" in caplog.text) == (name in ("qwen3_vl", "idefics3"))
    assert found[0][0] == pytest.approx(np.log(2), abs=1e-5)
    assert_same(*found)


def test_a_model_that_is_given_only_text_never_reads_its_tower(folders, tmp_path):
    folder = shutil.copytree(folders("idefics3"), tmp_path / "model")
    model = kerasft.CausalLM.from_preset(folder)
    stored = tiny.read_tensors(folder)
    text = sum(x.size for name, x in stored.items() if not re.search("vision|connector", name))
    model.evaluate(kerasft.load_dataset(tiny.chats(2), model.tokenizer), verbose=0)
    assert model.count_params() == text
    prompt = [asking(picture(0), "the cat")]
    (folder / "model.safetensors").rename(away := tmp_path / "away")
    with pytest.raises(kerasft.InputError, match="files have moved"):
        model.generate(prompt)
    assert model.count_params() == text
    away.rename(folder / "model.safetensors")
    model.generate(prompt, max_new_tokens=1)
    assert model.count_params() == sum(x.size for x in stored.values())
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == text


def test_wrong_names_and_sizes_are_explained(folders):
    model = kerasft.CausalLM.from_preset(folders("gemma3"))
    with pytest.raises(kerasft.InputError, match="matches no projection.*modules_to_save"):
        model.enable_lora(2, target_modules=["multi_modal_projector"])
    with pytest.raises(kerasft.InputError, match="'vision_tower.none', which is no layer"):
        model.enable_lora(2, modules_to_save=["vision_tower.none"])
    with pytest.raises(kerasft.InputError, match="only some of the tower's blocks"):
        model.enable_lora(2, modules_to_save=["vision_tower.layers.1"])
    teacher = kerasft.CausalLM.from_preset(folders("gemma3"))
    teacher.tokenizer.configure_pictures(image_mean=[0, 0, 0])
    model.compile(loss=kerasft.losses.Distillation(teacher))
    with pytest.raises(kerasft.InputError, match="teacher's picture processor differs"):
        model.evaluate(kerasft.load_dataset(ROWS[:1], model.tokenizer))
    model.tokenizer.configure_pictures(image_seq_length=4)
    with pytest.raises(kerasft.InputError, match="token of 8 pixels a side.*of 12"):
        model.generate([asking(picture(0))])


def test_a_saved_dora_adapter_reaches_its_tower_and_not_vllm(folders, tmp_path):
    model = kerasft.CausalLM.from_preset(folders("idefics3"))
    model.enable_lora(2, use_dora=True, target_modules=["q_proj", "connector"])
    tiny.stir_adapter(model).export_to_peft(tmp_path / "dora")
    batch = kerasft.load_dataset(ROWS[:1], model.tokenizer).batch(0)
    again = kerasft.CausalLM.from_preset(tmp_path / "dora")
    np.testing.assert_array_equal(again(batch), model(batch))
    assert again.count_params() == model.count_params()
    adapted(folders("idefics3")).export_to_peft(tmp_path / "lora")
    words = ["export", f"--model={tmp_path}/lora", f"--output-dir={tmp_path}/out"]
    assert main([*words, "--format=vllm"]) != 0
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_fit_on_text_can_sample_replies_to_a_picture(folders):
    model, prompt = kerasft.CausalLM.from_preset(folders("idefics3")), [asking(picture(0))]
    model.compile()
    data = kerasft.load_dataset(tiny.chats(1), model.tokenizer)
    asks = keras.callbacks.LambdaCallback(on_train_begin=lambda _: model.generate(prompt))
    with pytest.raises(kerasft.InputError, match="during a fit on text"):
        model.fit(data, callbacks=[asks], verbose=0)
    samples = kerasft.callbacks.SampleReplies([prompt], max_new_tokens=2)
    model.fit(data, callbacks=[samples], verbose=0)
    assert samples.replies[1] == model.generate([prompt], max_new_tokens=2)


def test_a_chats_cache_gives_the_replies_of_a_fresh_start(folders):
    model, memory, turns = kerasft.CausalLM.from_preset(folders("qwen3_vl")), Memory(), []
    pools = []
    for turn in asking(picture(0), "the"), asking("and"), asking(picture(1)):
        (prompt,), _ = read_prompts([*turns, turn], model.tokenizer, model.backbone.spec)
        reply = "".join(model._stream(prompt, 3, Sampling(), (), memory))
        assert reply == model.generate([*turns, turn], max_new_tokens=3)
        turns += turn, {"role": "assistant", "content": "a"}
        pools.append(memory.pool)
    assert pools[0] is pools[1] is not pools[2]


def write_rows(folder, rows):
    for number in range(len(rows)):
        picture(number).save(folder / f"{number}.png")
    rows = [row | {"image": f"{number}.png"} for number, row in enumerate(rows)]
    return tiny.write_rows(folder / "rows.jsonl", rows)


@pytest.mark.slow
def test_a_run_resumes_exactly_and_is_used_as_it_was_trained(folders, tmp_path, capsys):
    data = write_rows(tmp_path, tiny.pairs(8))
    reading = [f"--model={folders('idefics3')}", f"--data={data}", "--batch-size=2", "--no-packing"]
    reading.append('--image-processor={"do_image_splitting": false}')
    tuning = ["--lora-r=2", "--lora-target-modules=q_proj,vision_model.fc1", "--scheduler=constant"]
    tuning += ["--lora-modules-to-save=connector", "--learning-rate=0.01", "--warmup-steps=0"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    for folder, steps in (whole, 4), (broken, 2), (broken, 4):
        more = [f"--output-dir={folder}", f"--max-steps={steps}", "--samples=1"]
        assert main(["sft", *reading, *tuning, *more]) == 0
    first, second = (
        tiny.read_tensors(run / "model", "adapter_model.safetensors") for run in (whole, broken)
    )
    assert any("vision_model" in name and x.any() for name, x in first.items() if "_B" in name)
    jax.tree.map(np.testing.assert_array_equal, first, second)
    assert '<img src="data:image/jpeg;base64,' in (whole / "report.html").read_text()

    losses = []
    for source in whole, whole / "checkpoints" / "4", tmp_path / "model.keras":
        load = keras.saving.load_model if source.suffix else kerasft.CausalLM.from_preset
        rows = kerasft.load_dataset(data, (model := load(source)).tokenizer, batch_size=2)
        losses.append(model.evaluate(rows, verbose=0, return_dict=True)["loss"])
        assert "Pictures take 32 tokens" in rows.summary()
        if not source.suffix:
            model.save(tmp_path / "model.keras")
    assert losses == pytest.approx(losses[:1] * 3, rel=1e-6)

    capsys.readouterr()
    assert main(["plan", *reading, *tuning, "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    model.compile()
    assert model.plan(rows)["bytes"]["optimizer"] == planned["bytes"]["optimizer"]
    assert model.plan(rows)["bytes"]["weights"] == planned["bytes"]["weights"]
    assert main(["predict", f"--model={whole}", f"--data={data}", "--max-new-tokens=1"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 8
    assert main(["inspect", *reading]) == 0
    assert f"Picture {tmp_path / '0.png'}: 23 by 17, 4 tokens" in capsys.readouterr().out


@pytest.mark.slow
def test_grpo_trains_on_the_probabilities_that_it_sampled_with(folders, tmp_path):
    model, seen = adapted(folders("qwen3_vl")), []

    def odd(completion_ids, prompts, image, **columns):
        seen.extend(zip(prompts, image, completion_ids, strict=True))
        return [float(sum(ids) % 2) for ids in completion_ids]

    loss = kerasft.losses.GRPO(odd, num_generations=4, max_completion_length=3, beta=0.1)
    model.compile(keras.optimizers.SGD(0.0), loss)
    path = write_rows(tmp_path, [{"prompt": "the cat"}] * 2)
    data = kerasft.load_prompts(path, model.tokenizer, batch_size=2)
    source = model._trainer._source_for(data)
    logs = model.fit(data, verbose=0).history
    assert {each[:2] for each in seen} == {("the cat", "0.png"), ("the cat", "1.png")}
    assert logs["kl"] == pytest.approx([0], abs=1e-6)

    # The entropy is the sampler's, and the batch is the training pass's.
    batch = source.batch(0, model)
    log_p = np.asarray(jax.nn.log_softmax(model(batch)))[batch.target_weights > 0]
    assert batch.pictures.is_filled.sum() < 8
    assert -(np.exp(log_p) * log_p).sum(-1).mean() == pytest.approx(logs["entropy"][0], rel=1e-5)

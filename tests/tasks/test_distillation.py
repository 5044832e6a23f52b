import jax
import keras
import numpy as np
import pytest

import kerasft
from kerasft import callbacks
from kerasft.losses import Distillation
from tests import small_run, tiny


@pytest.fixture(scope="module")
def teacher_folder(tmp_path_factory):
    """Another family and another width of table, with the same tokenizer."""
    return tiny.write_gpt2(tmp_path_factory.mktemp("teacher"))


def test_the_loss_is_the_divergence_of_the_whole_logits(llama, teacher_folder):
    model, teacher = map(kerasft.CausalLM.from_preset, (llama, teacher_folder))
    model.compile(None, Distillation(teacher, beta=0.0))
    data = kerasft.load_dataset(tiny.chats(40), model.tokenizer, max_length=256, batch_size=2)
    ids, trained = np.zeros((2, 40, 96), int)
    for row, example in enumerate(data.examples):
        ids[row, : len(example)], trained[row, : len(example) - 1] = (
            example.ids,
            example.trained[1:],
        )
    own, theirs = (jax.nn.log_softmax(each(ids)) for each in (model, teacher))
    expected = np.average((np.exp(theirs) * (theirs - own)).sum(-1), weights=trained)
    assert model.evaluate(data, verbose=0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_student_ends_nearer_its_teacher_than_sft_on_the_same_tokens(llama, teacher_folder):
    teacher = kerasft.CausalLM.from_preset(teacher_folder)
    starts = [[5 + n, 9] for n in range(80)]
    replies = teacher.generate(
        starts, max_new_tokens=14, temperature=1.0, seed=0, stop_token_ids=None
    )
    rows = [{"input_ids": a + b} for a, b in zip(starts, replies, strict=True)]
    train, held_out = kerasft.load_dataset(rows, teacher.tokenizer, batch_size=2).split(0.2)

    def distance(loss):
        model = kerasft.CausalLM.from_preset(llama)
        if loss:
            model.compile(keras.optimizers.Adam(3e-3), loss)
            model.fit(train, epochs=3, verbose=0)
        model.compile(None, Distillation(teacher, beta=0.5))
        return model.evaluate(held_out, verbose=0)

    assert distance(Distillation(teacher)) < 0.8 * min(distance(None), distance("auto"))


@pytest.mark.slow
def test_a_mix_of_both_kinds_of_step_resumes_and_is_the_same_on_a_mesh(
    llama, teacher_folder, tmp_path
):
    def train(folder, *more, **mesh):
        keras.distribution.set_distribution(
            kerasft.distribute(**mesh or {"devices": jax.devices()[:1]})
        )
        model, teacher = map(kerasft.CausalLM.from_preset, (llama, teacher_folder))
        model.enable_lora(2, dropout=0.1)
        loss = Distillation(teacher, on_policy_fraction=0.5, max_completion_length=3)
        model.compile(keras.optimizers.Adam(0.01), loss)
        data = kerasft.load_dataset(tiny.pairs(12), model.tokenizer, batch_size=2, packing=False)
        saving = [callbacks.MetricsLog(folder), callbacks.Checkpoint(folder, every_steps=2), *more]
        model.fit(data, callbacks=saving, verbose=0)
        tokens = [data.examples.lengths[data.numbers(step)].sum() for step in range(6)]
        return small_run.learned(folder), tokens

    expected, of_the_data = train(tmp_path / "unbroken")
    is_own = np.diff([0, *(line["num_tokens"] for line in expected)]) != of_the_data
    assert 0 < is_own.sum() < 6
    with pytest.raises(RuntimeError, match="crashed"):
        train(tmp_path / "run", small_run.At(3, small_run.crash))
    assert train(tmp_path / "run")[0] == expected
    found = train(tmp_path / "mesh", fsdp=4, sequence=2)[0]
    assert [x["loss"] for x in found] == pytest.approx([x["loss"] for x in expected], rel=1e-4)


def test_a_teacher_with_other_tokens_is_refused(llama):
    model, teacher = map(kerasft.CausalLM.from_preset, (llama, llama))
    model.tokenizer.add_tokens(["<new>"])
    with pytest.raises(kerasft.InputError, match=r"'<new>' is number .* unknown for the teacher"):
        model.compile(loss=Distillation(teacher))
    with pytest.raises(kerasft.InputError, match="student itself"):
        model.compile(loss=Distillation(model))

import math

import jax
import keras
import numpy as np
import pytest

import kerasft
from kerasft import callbacks, losses
from kerasft.training.rollouts.rewarded import RewardedCompletions
from tests import scripted, small_run, tiny

TOOLS = (
    "{% if tools %}<|start|>system\n{{ tools[0].function.name }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def low_ids(completion_ids, **columns):
    return [float(np.mean(np.less(ids, 150))) for ids in completion_ids]


def new(source, rewards=low_ids, rate=0.01, lora=True, share=True, quantize=None, **options):
    model = kerasft.CausalLM.from_preset(source, quantize=quantize)
    if lora:
        model.enable_lora(4, target_modules=["v_proj", "down_proj"])
    options = {"num_generations": 4, "max_completion_length": 6} | options
    model.compile(
        keras.optimizers.Adam(rate), losses.GRPO(rewards, **options), share_prefixes=share
    )
    return model, kerasft.load_prompts(tiny.prompts(5), model.tokenizer, batch_size=2)


def batches_of(monkeypatch):
    seen, own = [], RewardedCompletions.batch
    monkeypatch.setattr(RewardedCompletions, "batch", lambda *a: seen.append(own(*a)) or seen[-1])
    return seen


def test_the_reward_rises_and_is_reported(llama, tmp_path, capsys):
    model, data = new(llama, rate=0.02, lora=False)
    held_out = kerasft.load_prompts(tiny.prompts(3, seed=1), model.tokenizer)
    watching = [callbacks.MetricsLog(tmp_path), callbacks.Report(tmp_path), callbacks.Progress()]
    checkpoint = callbacks.Checkpoint(tmp_path)
    history = model.fit(
        data, epochs=8, validation_data=held_out, callbacks=[*watching, checkpoint]
    ).history
    assert history["reward"][-1] > history["reward"][0] + 0.25
    first_best = int(np.argmax(history["val_reward"]))
    assert checkpoint.best.endswith(f"/{3 * (first_best + 1)}")
    line = small_run.learned(tmp_path)[0]
    assert line["entropy"] == pytest.approx(math.log(tiny.VOCABULARY), rel=0.15)
    assert line["completions/mean_length"] <= 6
    assert "rewards/low_ids/mean" in capsys.readouterr().err
    page = (tmp_path / "report.html").read_text()
    assert all(part in page for part in ("Held-out reward", "Tokens in a", "best and worst"))


def test_a_groups_prompt_is_computed_once_and_that_changes_nothing(llama, monkeypatch):
    seen, learned = batches_of(monkeypatch), []
    for share in True, False:
        model, data = new(llama, share=share, beta=0.1, num_iterations=2)
        model.fit(data, steps_per_epoch=2, verbose=0)
        learned.append(tiny.snapshot(model.trainable_weights))
    prompts = data.examples.lengths[data.numbers(0)]
    assert seen[2].padding_mask.sum() - seen[0].padding_mask.sum() >= 3 * (prompts - 1).sum()
    for name, value in learned[0].items():
        np.testing.assert_allclose(value, learned[1][name], atol=2e-5)


@pytest.mark.slow
def test_eight_devices_write_and_learn_what_one_does(llama):
    def run(**mesh):
        keras.distribution.set_distribution(kerasft.distribute(**mesh))
        written = []

        def reward(completion_ids):
            written.append(completion_ids)
            return low_ids(completion_ids)

        model, data = new(llama, reward, beta=0.1, quantize="int8")
        return written, model.fit(data, verbose=0).history

    (written, logs), (expected, alone) = run(fsdp=4, tensor=2), run(devices=jax.devices()[:1])
    assert written == expected
    assert logs["kl"][0] > 0
    assert {k: v[0] for k, v in logs.items()} == pytest.approx(
        {k: v[0] for k, v in alone.items()}, abs=1e-5
    )


@pytest.mark.parametrize("lora", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_failing_reward_saves_the_run_and_it_goes_on_bit_for_bit(llama, tmp_path, lora):
    def train(folder, failing_at=None):
        def reward(completion_ids, trainer_state, **columns):
            return [
                1 / (trainer_state.global_step != failing_at) * x for x in low_ids(completion_ids)
            ]

        model, data = new(llama, reward, lora=lora, beta=0.1, num_iterations=2)
        saving = [callbacks.MetricsLog(folder), callbacks.Checkpoint(folder, every_steps=3)]
        history = model.fit(data, callbacks=saving, verbose=0).history
        return tiny.snapshot(model.weights), small_run.learned(folder), history

    expected = train(tmp_path / "unbroken")
    with pytest.raises(
        kerasft.InputError, match=r"reward raised ZeroDivisionError.*for the data, row"
    ):
        train(tmp_path / "run", failing_at=4)
    assert small_run.saved_steps(tmp_path / "run") == [3, 4]
    # Step 3 is between two iterations on one batch of completions.
    (tmp_path / "run" / "checkpoints" / "4").rename(tmp_path / "gone")
    np.testing.assert_equal(train(tmp_path / "run"), expected)


def test_it_says_when_nothing_is_being_learned(llama, caplog):
    model, data = new(llama, "regex:never", max_completion_length=1)
    before = tiny.snapshot(model.weights)
    logs = model.fit(data, steps_per_epoch=10, verbose=0).history
    assert logs["frac_reward_zero_std"] == [1]
    assert caplog.text.count("Nothing is being learned") == 1
    np.testing.assert_equal(tiny.snapshot(model.weights), before)


def test_tools_are_called_over_turns_and_their_results_are_not_trained(llama, monkeypatch):
    def add(a: int, b: int) -> str:
        """Adds two numbers."""
        return f"{a + b}<|end|>"

    def turns(completions):
        seen.append(completions)
        return [float(len(messages)) for messages in completions]

    def said(text):
        return model.tokenizer.backend.encode(f"{text}<|end|>").ids

    seen, batches = [], batches_of(monkeypatch)
    model, _ = new(llama, turns, num_generations=2, max_completion_length=200, tools=[add])
    model.tokenizer.chat_template = TOOLS
    good, bad = (
        f'<call>{{"name":"{n}", "arguments": {{"a": 2, "b": 3}}}}</call>' for n in ("add", "rm")
    )
    prompts = scripted.script(model, [said(f"So {good}"), said("No.")], [said(bad)], [said("5")])
    data = kerasft.load_prompts([tiny.chat("2 + 3?")], model.tokenizer)
    logs = model.fit(data, verbose=0).history

    assert model.tokenizer.decode(prompts[0][0]).startswith("<|start|>system\nadd<|end|>")
    assert [(turn["role"], turn["content"]) for turn in seen[-1][0]] == [
        *(("assistant", "So"), ("tool", "5<|end|>")),
        *(("assistant", ""), ("tool", "{'error': 'Tool rm not found.'}"), ("assistant", "5")),
    ]
    result = prompts[1][0][len(prompts[0][0]) + len(said(f"So {good}")) :]
    assert model.tokenizer.decode(result) == "<|start|>tool\n5<|end|><|end|><|start|>assistant\n"
    assert result.count(said("")[0]) == 1
    trained = batches[0].target_ids[batches[0].target_weights > 0]
    assert sorted(trained) == sorted(said(f"So {good}") + said("No.") + said(bad) + said("5"))
    assert (logs["tools/call_frequency"], logs["tools/failure_frequency"]) == ([1], [0.5])


def test_a_reward_model_scores_each_prompt_with_its_completion(llama):
    judge = tiny.stir_head(kerasft.TextClassifier.from_preset(llama, num_classes=1))
    model, data = new(llama, [judge, "exact_match"], reward_weights=[2, 1])
    asked = [row["prompt"] for row in tiny.prompts(5)]
    replies = model.generate(asked, max_new_tokens=6)
    chats = [tiny.chat(*pair)["messages"] for pair in zip(asked, replies, strict=True)]
    found = model.evaluate(data, return_dict=True)
    assert found["reward"] == pytest.approx(2 * judge.predict(chats).mean(), abs=1e-5)


def test_the_plan_counts_the_cache_and_a_reference_that_is_not_an_adapters(llama):
    def planned(**options):
        model, data = new(llama, **options)
        return model.plan(data)["bytes"]

    full, lora = (
        planned(lora=on, beta=0.1)["weights"] / planned(lora=on)["weights"] for on in (0, 1)
    )
    assert (full, lora) == (2, pytest.approx(1, abs=0.04))
    cache = 256 * 2 * 2 * 2 * 8 * 4 * 200
    assert planned(num_generations=128, max_completion_length=200)["activations"] > cache / 4


def test_a_keras_file_names_the_rewards_and_runs_no_file(llama, tmp_path):
    model, data = new(llama, [low_ids, "regex:a"], beta=0.1)
    model.save(path := tmp_path / "model.keras")
    with pytest.raises((kerasft.InputError, TypeError), match="custom_objects"):
        keras.saving.load_model(path)
    again = keras.saving.load_model(path, custom_objects={"low_ids": low_ids})
    assert again.evaluate(data) == model.evaluate(data)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"rewards": "exact_mach"}, "Did you mean exact_match"),
        ({"rewards": "regex:("}, "not a regular expression"),
        ({"reward_weights": [1, 2]}, "Received: 1 and 2"),
        ({"num_generations": 1}, "at least 2"),
        ({"loss_type": "ppo"}, "dapo or grpo"),
        ({"temperature": 0}, "above 0"),
        ({"tools": [lambda x: x]}, "docstring"),
    ],
)
def test_a_bad_setting_is_named(options, complaint):
    with pytest.raises(kerasft.InputError, match=complaint):
        losses.GRPO(**{"rewards": "json"} | options)


def test_the_wrong_kind_of_data_is_named(llama):
    model, prompts = new(llama)
    with pytest.raises(kerasft.InputError, match=r"takes prompts, from kerasft\.load_prompts"):
        model.fit(kerasft.load_dataset(tiny.pairs(2), model.tokenizer))
    model.compile()
    with pytest.raises(kerasft.InputError, match=r"Use kerasft\.losses\.GRPO"):
        model.fit(prompts)

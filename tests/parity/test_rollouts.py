"""GRPO, RLOO and distillation against TRL's trainers, on the same completions."""

import datasets
import keras
import numpy as np
import pytest
import torch
import transformers
import trl

import kerasft
from kerasft import losses
from tests import scripted, tiny
from tests.parity import peers
from tests.parity.test_preferences import write_base
from tests.sampling import sampled

GROUP, LIMIT, END = 4, 8, 1
ROWS = [{"prompt": row["prompt"], "easy": n == 1} for n, row in enumerate(tiny.preferences(3))]
_DRAW = np.random.default_rng(0)
COMPLETIONS = [[*_DRAW.integers(4, 290, n).tolist(), END][:LIMIT] for n in [2, 8, 0, 5] * 3]
FORMS = {
    "dapo": {"epsilon_high": 0.05, "epsilon": 0.02, "temperature": 0.7},
    "grpo": {"loss_type": "grpo", "beta": 0.5, "epsilon": 0.05, "reward_weights": [1.0, -0.3]},
    "dr_grpo": {
        "loss_type": "dr_grpo",
        "scale_rewards": "none",
        "mask_truncated_completions": True,
    },
    "sequence": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.01},
    "batch": {"importance_sampling_level": "sequence", "scale_rewards": "batch", "beta": 0.1},
    "rloo": {"loss_type": "rloo", "beta": 0.2, "epsilon": 0.1},
}


def odd_ids(completion_ids, easy, **columns):
    """One group's completions all have the same."""
    return [1.0 if e else float(sum(ids) % 5) for ids, e in zip(completion_ids, easy, strict=True)]


def length(completions, easy, **columns):
    texts = [completion[0]["content"] for completion in completions]
    return [None if e else len(text) / 10 for text, e in zip(texts, easy, strict=True)]


def peer_that_writes(source, completions):
    def generate(input_ids, **options):
        rows = [ids + [END] * (LIMIT - len(ids)) for ids in completions]
        return torch.cat([input_ids, torch.tensor(rows)], 1)

    peer = peers.load(source)
    peer.generate = generate
    return peer


def train(trainer, config, peer, base, steps, rate, options, **arguments):
    common = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    common |= {"optim": "sgd", "learning_rate": rate, "lr_scheduler_type": "constant"}
    common |= {"max_grad_norm": 0, "logging_steps": 1, "max_steps": steps, "shuffle_dataset": False}
    common |= {"gradient_checkpointing": False, "max_completion_length": LIMIT}
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, padding_side="left")
    made = trainer(
        peer,
        args=config(str(base.parent / "trl"), **common, **options),
        processing_class=tokenizer,
        **arguments,
    )
    made.train()
    return made.state.log_history[:steps]


def assert_same_weights(model, peer, base, rate):
    """As gradients: the changes over the rate."""
    model.export_to_transformers(base.parent / "ours")
    ours, start = (peers.load(folder).state_dict() for folder in (base.parent / "ours", base))
    largest = max(float((ours[name] - start[name]).abs().max()) for name in start) / rate
    assert largest > 0.005
    for name, theirs in peer.state_dict().items():
        np.testing.assert_allclose((ours[name] - theirs) / rate, 0, atol=1e-4, err_msg=name)


class Steps(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.logs = []

    def on_train_batch_end(self, batch, logs=None):
        self.logs.append(dict(logs))


@pytest.mark.parametrize("form", sampled([*FORMS], ["dapo", "grpo", "dr_grpo", "sequence", "rloo"]))
def test_each_form_has_trls_losses_and_gradients(form, tmp_path):
    """Two steps on each of two batches: ratios are clipped, and the reference is left behind."""
    base, options, rate = write_base(tmp_path / "base"), FORMS[form], 0.02
    options = options | {"num_generations": GROUP, "num_iterations": 2}
    model, steps = kerasft.CausalLM.from_preset(base), Steps()
    scripted.script(model, COMPLETIONS, COMPLETIONS)
    loss = losses.GRPO([odd_ids, length], max_completion_length=LIMIT, **options)
    model.compile(keras.optimizers.SGD(rate), loss)
    data = kerasft.load_prompts(ROWS, model.tokenizer, batch_size=3, shuffle=False)
    model.fit(data, epochs=2, callbacks=[steps], verbose=0)

    kinds = trl.GRPOTrainer, trl.GRPOConfig
    if form == "rloo":
        kinds, _ = (trl.RLOOTrainer, trl.RLOOConfig), options.pop("loss_type")
    tiny.edit_json(base / "config.json", architectures=["Qwen2ForCausalLM"])
    peer, options["per_device_train_batch_size"] = peer_that_writes(base, COMPLETIONS), 3 * GROUP
    given = {"reward_funcs": [odd_ids, length], "train_dataset": datasets.Dataset.from_list(ROWS)}
    theirs = train(*kinds, peer, base, 4, rate, options, **given)

    names = ["loss", "grad_norm", "rewards/length/mean", "completions/clipped_ratio"]
    names += ["kl", "reward", "reward_std", "clip_ratio/region_mean"] * (
        form not in ("rloo", "sequence", "batch")
    )
    for own, other in zip(steps.logs, theirs, strict=True):
        for name in other.keys() & names:
            assert own[name] == pytest.approx(other[name], abs=1e-4), name
    assert form in ("dr_grpo", "batch") or steps.logs[1]["clip_ratio/region_mean"] > 0
    assert_same_weights(model, peer, base, rate)


@pytest.mark.parametrize(
    "case", sampled([(0.0, 1.0), (0.3, 2.0), (1.0, 0.7)], [(0.3, 2.0), (1.0, 0.7)]), ids=str
)
def test_distillation_has_trls_loss_and_gradient(case, tmp_path):
    base, options = (
        write_base(tmp_path / "base"),
        dict(zip(("beta", "temperature"), case, strict=True)),
    )
    torch.manual_seed(1)
    peers.stirred(peers.load(base)).save_pretrained(tmp_path / "teacher")
    tiny.write_tokenizer(tmp_path / "teacher")
    model, teacher = (kerasft.CausalLM.from_preset(f) for f in (base, tmp_path / "teacher"))
    scripted.script(model, COMPLETIONS[:3])
    loss = losses.Distillation(teacher, max_completion_length=LIMIT, **options)
    model.compile(keras.optimizers.SGD(0.1), loss)
    data = kerasft.load_prompts(ROWS, model.tokenizer, batch_size=3, shuffle=False)
    ours = model.fit(data, verbose=0).history["loss"]

    peer, options["per_device_train_batch_size"] = peer_that_writes(base, COMPLETIONS[:3]), 3
    given = {"teacher_model": peers.load(tmp_path / "teacher")}
    given["train_dataset"] = datasets.Dataset.from_list(ROWS)
    (theirs,) = train(
        trl.DistillationTrainer, trl.DistillationConfig, peer, base, 1, 0.1, options, **given
    )
    assert ours == pytest.approx([theirs["loss"]], abs=1e-4)
    assert_same_weights(model, peer, base, 0.1)


def test_the_repetition_penalty_and_min_p_are_transformers(tmp_path):
    base, prompt = write_base(tmp_path / "base"), tiny.token_ids(1, 40)[0].tolist()
    model, peer = kerasft.CausalLM.from_preset(base), peers.load(base)
    for penalty in 1.8, 0.5:
        expected = peers.greedy(peer, prompt, 30, repetition_penalty=penalty)
        assert model.generate(prompt, max_new_tokens=30, repetition_penalty=penalty) == expected
    logits = torch.tensor(peers.logits(peer, [prompt])[:, -1]) / 0.8
    allowed = transformers.MinPLogitsWarper(0.3)(None, logits)[0].isfinite().nonzero().ravel()
    drawn = model.generate([prompt] * 400, max_new_tokens=1, temperature=0.8, min_p=0.3, seed=0)
    assert 1 < len(allowed) < 40
    assert set(np.ravel(drawn)) == set(allowed.tolist())

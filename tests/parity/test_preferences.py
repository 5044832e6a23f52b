"""Each preference loss, and its gradient, against TRL's own trainers on the same examples."""

import datasets
import keras
import numpy as np
import pytest
import torch
import transformers
import trl
from trl.experimental import cpo, orpo

import kerasft
from kerasft import losses
from tests import tiny
from tests.parity import peers

PAIRS = tiny.preferences(5)
LABELLED = tiny.labelled(5)
DPO, KTO = (trl.DPOTrainer, trl.DPOConfig), (trl.KTOTrainer, trl.KTOConfig)
CASES = {
    "dpo": (losses.DPO(0.3), *DPO, {"beta": 0.3}),
    "ipo": (losses.IPO(0.7), *DPO, {"beta": 0.7, "loss_type": "ipo"}),
    "orpo": (losses.ORPO(0.6), orpo.ORPOTrainer, orpo.ORPOConfig, {"beta": 0.6}),
    "simpo": (
        losses.SimPO(1.5, 0.4, 0.1),
        *(cpo.CPOTrainer, cpo.CPOConfig),
        {"loss_type": "simpo", "cpo_alpha": 0, "beta": 1.5, "simpo_gamma": 0.4}
        | {"label_smoothing": 0.1},
    ),
    "kto": (
        losses.KTO(0.3, 1.2, 0.7),
        *KTO,
        {"beta": 0.3, "desirable_weight": 1.2, "undesirable_weight": 0.7},
    ),
}


def write_base(folder):
    """Its template ends a chat at the end token, as TRL trains whatever follows that too."""
    peers.write("qwen2", folder)
    template = tiny.CHATML.replace("<|end|>{{ '\\n' }}", "</s>")
    tiny.write_tokenizer(folder, template)
    return folder


def moved(model, rows):
    """Takes the model away from its reference, so that the rewards and the drift are not zero."""
    data = kerasft.load_dataset(rows, model.tokenizer, batch_size=8, max_length=64)
    model.evaluate(data, verbose=0)
    teacher = kerasft.CausalLM.from_preset(model.origin.source.name)
    teacher.compile(keras.optimizers.SGD(0.02))
    chats = [{"messages": r["prompt"] + r.get("chosen", r.get("completion"))} for r in rows]
    teacher.fit(kerasft.load_dataset(chats, model.tokenizer, batch_size=8), verbose=0)
    model.set_weights(teacher.get_weights())
    return data


@pytest.mark.parametrize("name", CASES)
def test_the_loss_its_metrics_and_its_gradient_are_trls(name, tmp_path):
    loss, trainer, config, options = CASES[name]
    rows, base = LABELLED if name == "kto" else PAIRS, write_base(tmp_path / "base")
    model = kerasft.CausalLM.from_preset(base)
    model.compile(keras.optimizers.SGD(1.0), loss)
    data = moved(model, rows)
    # For KTO each prompt gets the reply before it: here by hash, and in TRL after a shuffle.
    shuffled = datasets.Dataset.from_dict({"n": range(len(rows))}).shuffle(seed=42)["n"]
    rows = [rows[n] for n in np.argsort(data.corpus.records.hashes())[np.argsort(list(shuffled))]]
    model.export_to_transformers(tmp_path / "policy")
    ours = model.fit(data, verbose=0).history
    model.export_to_transformers(tmp_path / "ours")

    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "remove_unused_columns": False}
    settings["per_device_train_batch_size"] = len(rows)
    theirs = trainer(
        model=(policy := peers.load(tmp_path / "policy")),
        **({"ref_model": peers.load(base)} if loss.uses_reference else {}),
        args=config(str(tmp_path / "trl"), **settings, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
    )
    value = theirs.compute_loss(policy.train(), theirs.data_collator(list(theirs.train_dataset)))
    value.backward()
    torch.optim.SGD(policy.parameters(), 1.0).step()
    policy.save_pretrained(tmp_path / "theirs")

    peers.assert_close(ours["loss"][0], value.item(), 1e-4)
    logged = (theirs._metrics if loss.uses_reference else theirs._stored_metrics)["train"]
    for metric in (metric for metric in ours if metric.startswith(("rewards/", "kl"))):
        assert ours[metric][0] == pytest.approx(logged[metric][0], abs=1e-4), metric
    assert abs(ours["kl" if name == "kto" else "rewards/margins"][0]) > 0.01
    start, *ends = (tiny.read_tensors(tmp_path / n) for n in ("policy", "ours", "theirs"))
    found, expected = (np.concatenate([(start[k] - e[k]).ravel() for k in start]) for e in ends)
    assert np.abs(expected).max() > 0.05
    peers.assert_close(found, expected, 1e-4)

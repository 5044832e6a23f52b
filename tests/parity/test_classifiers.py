"""Classifiers and reward models against transformers, PEFT and TRL."""

import json

import datasets
import keras
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from transformers import AutoModelForSequenceClassification as Auto
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

import kerasft
from tests import tiny
from tests.parity import peers
from tests.sampling import sampled

NAMES = ["cat", "dog", "mat"]
ROWS = tiny.tickets(12)
TEXTS = [row["text"] for row in ROWS]
KNOWN = [
    n
    for n, c in peers.CONFIGS.items()
    if c["model_type"] in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
]
PROBLEMS = {
    "single_label_classification": (NAMES, [row["label"] for row in ROWS]),
    "multi_label_classification": (
        NAMES,
        [[n for n in NAMES if n in t] * (len(t) > 20) for t in TEXTS],
    ),
    "regression": (["length"], [len(text) / 30 for text in TEXTS]),
}


def write(name, folder, names=NAMES, **options):
    peers.write(name, base := folder.parent / "base")
    torch.manual_seed(1)
    named = {"id2label": dict(enumerate(names)), "pad_token_id": 1}
    peers.stirred(Auto.from_pretrained(base, **named, **options)).save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return folder


def load(folder):
    return Auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def tokenized(folder):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)


def logits(peer, folder):
    with torch.no_grad():
        return peer.eval()(**tokenized(folder)).logits.numpy()


@pytest.mark.parametrize("name", sampled(KNOWN, ["gpt2", "qwen3"]))
def test_theirs_opens_here_and_ours_opens_there(name, tmp_path):
    folder = write(name, tmp_path / "theirs")
    model, expected = kerasft.TextClassifier.from_preset(folder), logits(load(folder), folder)
    assert model.class_names == NAMES
    peers.assert_close(model.predict(TEXTS), expected, 1e-4)
    # Without a mask, the padding token is looked past.
    peers.assert_close(model(tokenized(folder)["input_ids"].numpy()), expected, 1e-4)

    model = kerasft.TextClassifier.from_preset(tmp_path / "base", class_names=NAMES[::-1])
    tiny.stir_head(model).export_to_transformers(out := tmp_path / "ours")
    assert list(load(out).config.id2label.values()) == NAMES[::-1]
    peers.assert_close(model.predict(TEXTS), logits(load(out), out), 1e-4)


@pytest.mark.parametrize("problem", PROBLEMS)
def test_ten_steps_are_transformers(problem, tmp_path):
    names, labels = PROBLEMS[problem]
    folder = write("llama", tmp_path / "theirs", names, problem_type=problem)
    model, peer = kerasft.TextClassifier.from_preset(folder), load(folder)
    model.compile(keras.optimizers.SGD(0.002))
    ours = model.fit(TEXTS, labels, batch_size=12, epochs=10, verbose=0).history["loss"]

    if problem == "single_label_classification":
        labels = [names.index(label) for label in labels]
    elif problem == "multi_label_classification":
        labels = [[float(name in own) for name in names] for own in labels]
    optimizer, theirs = torch.optim.SGD(peer.parameters(), 0.002), []
    for _ in range(10):
        (loss := peer(**tokenized(folder), labels=torch.tensor(labels)).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        theirs.append(loss.item())
    assert theirs[-1] < 0.97 * theirs[0]
    peers.assert_close(ours, theirs, 1e-4)
    peers.assert_close(model.predict(TEXTS), logits(peer, folder), 1e-4)


def test_adapters_go_both_ways(tmp_path):
    base, out = peers.write("llama", tmp_path / "base"), tmp_path / "ours"
    model = kerasft.TextClassifier.from_preset(base, class_names=NAMES)
    model.enable_lora(2)
    tiny.stir_head(tiny.stir_adapter(model)).export_to_peft(out)
    expected, config = (
        model.predict(TEXTS),
        transformers.AutoConfig.from_pretrained(out / "classifier_config.json"),
    )
    assert list(config.id2label.values()) == NAMES
    for kind in Auto, peft.AutoPeftModelForSequenceClassification:
        peer = kind.from_pretrained(out, id2label=config.id2label, pad_token_id=config.pad_token_id)
        peers.assert_close(logits(peer, out), expected, 1e-4)
    again = kerasft.TextClassifier.from_preset(out)
    assert again.class_names == NAMES
    peers.assert_close(again.predict(TEXTS), expected, 1e-6)

    options = peft.LoraConfig(
        task_type="SEQ_CLS", r=2, target_modules="all-linear", init_lora_weights=False
    )
    peer = peft.get_peft_model(Auto.from_pretrained(base, num_labels=4, pad_token_id=1), options)
    peer.save_pretrained(tmp_path / "theirs")
    peers.assert_close(
        kerasft.TextClassifier.from_preset(tmp_path / "theirs").predict(TEXTS),
        logits(peer, base),
        1e-4,
    )


def test_the_reward_loss_and_its_gradient_are_trls(tmp_path):
    folder, rows = write("qwen2", tmp_path / "theirs", ["score"]), tiny.preferences(5)
    model, peer = kerasft.TextClassifier.from_preset(folder), load(folder)
    model.compile(keras.optimizers.SGD(0.1), kerasft.losses.BradleyTerry(0.05))
    sides = [
        model.predict([r["prompt"] + r[side] for r in rows]) for side in ("chosen", "rejected")
    ]
    ours = model.fit(kerasft.load_dataset(rows, model.tokenizer, batch_size=8), verbose=0).history
    assert ours["margin"][0] == pytest.approx(np.mean(sides[0] - sides[1]), abs=1e-5)

    options = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    options |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1}
    options |= {"logging_steps": 1, "center_rewards_coefficient": 0.05}
    trainer = trl.RewardTrainer(
        peer,
        trl.RewardConfig(str(tmp_path / "trl"), gradient_checkpointing=False, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(folder),
    )
    trainer.train()
    for name in "loss", "accuracy", "margin":
        assert ours[name][0] == pytest.approx(trainer.state.log_history[0][name], abs=1e-4)
    model.export_to_transformers(tmp_path / "ours")
    for name, value in load(tmp_path / "ours").state_dict().items():
        np.testing.assert_allclose((value - peer.state_dict()[name]) / 0.1, 0, atol=1e-4)
    assert json.loads((tmp_path / "ours" / "config.json").read_text())["id2label"] == {"0": "score"}

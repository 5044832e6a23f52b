"""Objects and folders that `datasets` makes, and token rows through PEFT."""

import datasets
import keras
import numpy as np
import peft
import pytest
import torch

import kerasft
from tests import tiny
from tests.parity import peers

IDS = np.array([[0, 293, 30, 294, 3, 31, 300, 1]])


@pytest.mark.parametrize("mixed", [None, "use_json"])
def test_a_dataset_gives_the_ids_of_its_rows_in_memory_and_on_disk(tokenizer, tmp_path, mixed):
    def ids(source, **options):
        return [e.ids.tolist() for e in kerasft.load_dataset(source, tokenizer, **options).examples]

    tokenizer.chat_template = None
    rows = [tiny.tool_chat(as_string=False), tiny.tool_chat(as_string=False), *tiny.chats(3)]
    rows[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"hour": 3}
    if mixed:
        rows[2]["messages"][1]["content"] = [{"type": "text", "text": "007"}]
    train = datasets.Dataset.from_list(rows, on_mixed_types=mixed)
    both = datasets.DatasetDict({"held": train.select([4]), "train": train})
    both.save_to_disk(tmp_path / "both", num_shards={"held": 1, "train": 2})
    train.to_parquet(tmp_path / "rows.parquet")
    datasets.load_from_disk(tmp_path / "both").map(lambda row: {"more": 1})  # Leaves cache files.
    folders = tmp_path / "both", tmp_path / "both" / "train", tmp_path / "rows.parquet"
    for source in train, train.to_iterable_dataset(), both, *folders:
        assert ids(source) == ids(rows)
    assert ids(tmp_path / "both", split="held") == ids(train.select([4])) == ids(rows[4:])


def test_peft_applies_our_token_rows(family, tmp_path):
    model = kerasft.CausalLM.from_preset(family)
    model.add_tokens([f"<|{number}|>" for number in range(10)])
    model.enable_lora(2)
    model.compile(keras.optimizers.SGD(0.5))
    ids = np.append(IDS, [[302, 301]], axis=1)
    model.fit(ids, epochs=3, verbose=0)
    model.export_to_peft(tmp_path / "adapter")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    peers.assert_close(peers.logits(theirs, ids), model(ids), 1e-4)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_we_apply_pefts_token_rows(family, tmp_path):
    config = peft.LoraConfig(r=2, target_modules="all-linear", trainable_token_indices=[294, 3])
    theirs = peft.get_peft_model(peers.load(family), config)
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, theirs.parameters()):
            parameter += torch.randn_like(parameter) * 0.1
    theirs.save_pretrained(tmp_path)
    peers.assert_close(kerasft.CausalLM.from_preset(tmp_path)(IDS), peers.logits(theirs, IDS), 1e-4)

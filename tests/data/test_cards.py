"""A data set's card says which files a config has, and what its classes are called."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest
import yaml
from huggingface_hub import constants

import kerasft
from kerasft._internal import disk
from tests import tiny

CONVERSION = "datasets/org/sums@refs/convert/parquet"
ENGLISH = {"config_name": "en", "data_files": "data/en-*.jsonl"}
FRENCH = {
    "config_name": "fr",
    "data_files": [
        {"split": "train", "path": ["data/fr.jsonl", "more/**"]},
        {"split": "held", "path": "./data/x.jsonl"},
    ],
}
FILES = "data/en-2.jsonl", "data/en-10.jsonl", "data/fr.jsonl", "data/x.jsonl", "more/a/b.jsonl"


def write(folder, *names, **card):
    """Each file holds its own name."""
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_rows(path, rows := [{"text": name}])
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    if card:
        (folder / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n# Sums\n")
    return folder


@pytest.fixture
def sums(hub_server, tmp_path):
    hub_server.repositories["datasets/org/sums"] = tmp_path / "sums"
    return tmp_path / "sums"


@pytest.fixture
def names(texts):
    return lambda source, **options: [text[1:] for text in texts(source, **options)]


@pytest.mark.parametrize("is_local", [False, True])
def test_configs_come_from_the_card_and_are_never_joined(sums, names, caplog, is_local):
    write(sums, *FILES, configs=[ENGLISH, FRENCH])
    name = str(sums) if is_local else "hf://datasets/org/sums"
    with pytest.raises(kerasft.InputError, match=f"no default. It has: en, fr. .* {name}/en"):
        names(name)
    assert names(f"{name}/en") == list(FILES[:2])
    assert names(f"{name}/fr") == ["data/fr.jsonl", "more/a/b.jsonl"]
    assert names(f"{name}/fr", split="held") == names(f"{name}/data/x.jsonl") == ["data/x.jsonl"]


def test_a_default_config_is_taken_and_named(sums, names, caplog):
    more = {"config_name": "more", "data_dir": "more", "default": True}
    write(sums, *FILES, configs=[ENGLISH, FRENCH, more])
    assert names("org/sums") == names(sums) == ["more/a/b.jsonl"]
    assert "Using the more config of org/sums, and not: en, fr." in caplog.text
    for inside, complaint in ("data", "several configs: en, fr"), ("de", "no config named de"):
        with pytest.raises(kerasft.InputError, match=complaint):
            names(f"org/sums/{inside}")


@pytest.mark.parametrize("configs", ["[{data_files: a}]", "[" * 3000, "&a [*a]"], ids=range(3))
def test_a_broken_card_is_named_and_can_be_passed(sums, names, configs):
    (write(sums, "a.jsonl") / "README.md").write_text(f"---\nconfigs: {configs}\n---\n")
    with pytest.raises(kerasft.InputError, match="card of .*sums cannot be read") as refusal:
        names("org/sums")
    assert names(str(refusal.value).split("'")[-2]) == ["a.jsonl"]


@pytest.mark.parametrize(
    ("files", "card"),
    [
        (["sums.py"], {}),
        (["a.jsonl", "b.jsonl.lz4"], {}),
        (["en.jsonl", "fr.jsonl"], {"dataset_info": [{"config_name": n} for n in ("en", "fr")]}),
        (["en.jsonl.lz4"], {"configs": [{"config_name": "en", "data_files": "en.*"}, FRENCH]}),
        (["en.csv"], {"configs": [{"config_name": "en", "column_names": ["text"]}, FRENCH]}),
    ],
)
def test_files_that_cannot_be_read_give_way_to_the_conversion(
    hub_server, sums, tmp_path, names, monkeypatch, files, card
):
    write(sums, *files, **card)
    with pytest.raises(kerasft.InputError, match="the hub has no Parquet conversion"):
        names("org/sums/en")
    shards = ["en/train-part0/0000.parquet", "en/train-part1/0000.parquet"]
    others = "en/partial-test/0000.parquet", "fr/train/0000.parquet"
    hub_server.repositories[CONVERSION] = write(tmp_path / "converted", *shards, *others)
    assert names("org/sums/en") == names("org/sums@~parquet/en") == shards
    assert not set(hub_server.asked) & {*files, *others}
    with pytest.raises(kerasft.InputError, match="It has: en, fr"):
        names("org/sums")
    with pytest.raises(kerasft.InputError, match="only the start") as refusal:
        names("org/sums/en", split="test")
    assert names(str(refusal.value).split("'")[-2]) == [others[0]]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert names("org/sums/en") == shards


def test_the_size_is_shown_and_checked_before_a_download(
    hub_server, sums, names, caplog, monkeypatch
):
    with (write(sums, "train.jsonl", "test.jsonl") / "train.jsonl").open("a") as file:
        file.write("\n" * 2**19)
    with monkeypatch.context() as patch:
        patch.setattr(disk, "free", lambda folder: 2**18)
        with pytest.raises(kerasft.InputError, match="(?s)disk is too small.*0.5 MiB.*HF_HOME"):
            names("org/sums")
    assert not hub_server.asked
    assert names("org/sums") == names("org/sums") == ["train.jsonl"]
    assert caplog.text.count("Downloading 1 file of org/sums: 0.5 MiB.") == 1


def test_a_class_in_the_card_is_its_name(sums, texts, monkeypatch):
    monkeypatch.setattr("kerasft.data.tokenizing.SMALLEST_FILES", 0)
    label = {"name": "answer", "dtype": {"class_label": {"names": {"1": "yes", "0": "no"}}}}
    write(sums, "a.jsonl", dataset_info={"features": [{"name": "question"}, label]})
    tiny.write_rows(sums / "a.jsonl", [{"question": "a", "answer": n} for n in (1, 0)])
    assert texts(sums / "a.jsonl") == ["a|1", "a|0"]
    assert texts("org/sums") == texts("hf://org/sums/a.jsonl") == texts(sums) == ["a|yes", "a|no"]


def with_classes(rows, column, classes):
    features = {column: {"names": classes, "_type": "ClassLabel"}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.Table.from_pylist(rows, metadata=about)


def test_a_class_in_parquet_is_its_name_and_none_is_a_bad_row(tmp_path, texts):
    table = with_classes([{"question": "a", "answer": n} for n in (1, -1)], "answer", ["no", "yes"])
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    assert texts(path, skip_bad_rows=True) == texts(table, skip_bad_rows=True) == ["a|yes"]


@pytest.mark.parametrize(
    ("classes", "labels"),
    [(["good", "bad"], [1, -1]), (["False", "True"], [-1, 1]), (["dull", "apt"], [-1, 1])],
)
def test_a_verdict_that_is_a_class_keeps_its_meaning(tokenizer, classes, labels):
    rows = [{"prompt": "a", "completion": f"b{n}", "label": n} for n in (0, 1)]
    table, columns = with_classes(rows, "label", classes), {"label": "label"}
    data = kerasft.load_dataset(table, tokenizer, columns=columns)
    assert [example.label for example in data.examples] == labels

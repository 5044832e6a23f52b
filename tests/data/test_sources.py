"""Globs, folders, the hub, TFDS and Python objects."""

import importlib.util
import json

import grain
import numpy as np
import pandas as pd
import pytest
from huggingface_hub import constants

import kerasft
from kerasft.cli import main
from tests import tiny

ROWS = [{"prompt": "a", "completion": "007"}, {"prompt": "b", "completion": "NA"}]
EXPECTED = ["a|007", "b|NA"]


def write(folder, *names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_rows(folder / name, [{"prompt": "x", "completion": name}])
    return folder


def names(found):
    return [text.removeprefix("x|") for text in found]


def test_a_glob_and_a_folder_are_read_in_counting_order(tmp_path, texts):
    parts = ["more/1.jsonl", "part-2.jsonl", "part-10.jsonl"]
    write(tmp_path, *parts, "README.md", ".hidden.jsonl")
    assert names(texts(tmp_path)) == names(texts(f"{tmp_path}/**/*.jsonl")) == parts
    assert names(texts([tmp_path / parts[2], str(tmp_path / parts[0])])) == parts[::-2]


@pytest.mark.parametrize(
    "pattern",
    [
        *("{}.jsonl", "{}/0.jsonl", "data/{}-00000-of-00001.jsonl", "sums_{}.json", "{}set.json"),
        *("training/{}.jsonl", "training_data_{}.jsonl"),
    ],
)
def test_a_folder_of_splits_uses_train_and_says_so(tmp_path, texts, caplog, pattern):
    write(tmp_path, *map(pattern.format, ("train", "val", "test")))
    assert names(texts(tmp_path)) == [pattern.format("train")]
    assert f"Using the train split of {tmp_path}, and not: test, validation." in caplog.text
    assert names(texts(tmp_path, split="val")) == [pattern.format("val")]


@pytest.mark.parametrize(
    ("files", "split", "complaint"),
    [
        (["test.json", "dev.json"], None, "no split named train. It has: validation, test"),
        (["a.jsonl"], "test", "has no splits"),
        (["a.jsonl", "notes.txt"], None, r"several formats.*\*.jsonl"),
        (["main/train.json", "hard/train.json"], None, "each of: hard, main"),
        (["data/all/train.json", "data/math/train.json"], None, "each of: data/all, data/math"),
        (["a.jsonl", "b.jsonl.lz4"], None, "b.jsonl.lz4, which kerasft cannot unpack"),
        (["README.md"], None, "holds no JSON"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, texts, files, split, complaint):
    with pytest.raises(kerasft.InputError, match=complaint):
        texts(write(tmp_path, *files), split=split)


def test_files_that_are_passed_over_are_named(tmp_path, texts, caplog):
    assert names(texts(write(tmp_path, "state.jsonl", "b.png"))) == ["state.jsonl"]
    assert "in no format that kerasft reads: b.png" in caplog.text
    assert names(texts(write(tmp_path, "our_training.jsonl"))) == ["our_training.jsonl"]
    assert "named for no split: state.jsonl" in caplog.text


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, texts, monkeypatch):
    monkeypatch.chdir(write(tmp_path, "data/chats/a.jsonl"))
    for typed, complaint in ("data/chat", "mean chats"), ("dat/a.jsonl", "not exist"):
        with pytest.raises(kerasft.InputError, match=complaint):
            texts(typed)


def test_a_hub_data_set_gives_one_split_and_fetches_no_other(
    hub_server, tmp_path, texts, monkeypatch
):
    files = [
        f"{subset}/{split}.jsonl" for subset in ("main", "hard") for split in ("train", "test")
    ]
    hub_server.repositories["datasets/org/sums"] = write(tmp_path / "sums", *files)
    assert names(texts("org/sums/main")) == ["main/train.jsonl"]
    assert set(hub_server.asked) & set(files) == {"main/train.jsonl"}
    assert names(texts("hf://datasets/org/sums/hard", split="test")) == ["hard/test.jsonl"]
    assert names(texts("hf://datasets/org/sums/*/test.jsonl")) == files[::-2]
    for name, complaint in ("org/sums", "each of: hard, main"), ("org/none", "no data set"):
        with pytest.raises(kerasft.InputError, match=complaint):
            texts(name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert names(texts("org/sums/main")) == ["main/train.jsonl"]


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_a_tfds_data_set_trains_without_tensorflow(
    tmp_path, llama, texts, monkeypatch, file_format
):
    assert importlib.util.find_spec("tensorflow") is None
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    rows, features = tiny.pairs(12), {name: tfds.features.Text() for name in ROWS[0]}

    # Unregistered, it is found by its files alone, as in another process.
    with tfds.core.registered.skip_registration():

        class Sums(tfds.core.GeneratorBasedBuilder):
            VERSION = "1.0.0"
            pkg_dir_path = tfds.core.Path(tmp_path)

            def _info(self):
                return tfds.core.DatasetInfo(
                    builder=self,
                    features=tfds.features.FeaturesDict(features),
                    disable_shuffling=True,
                )

            def _split_generators(self, manager):
                return {"train": enumerate(rows), "test": enumerate(ROWS)}

            def _generate_examples(self):
                raise NotImplementedError

    builder = Sums(data_dir=tmp_path, file_format=file_format)
    builder.download_and_prepare()
    assert texts("tfds://sums") == texts(builder.data_dir) == texts(rows)
    assert texts(builder.as_data_source(), split="test") == EXPECTED
    with pytest.raises(kerasft.InputError, match="no split named dev. It has: "):
        texts("tfds://sums", split="dev")
    for name, complaint in ("sumz", "no data set named sumz"), ("kubric:movi", "fetch code"):
        with pytest.raises(kerasft.InputError, match=complaint):
            texts(f"tfds://{name}")
    if file_format == "parquet":
        with pytest.raises(kerasft.InputError, match=r"gives 12 rows for train\[:3\]"):
            texts("tfds://sums", split="train[:3]")
    else:
        assert texts("tfds://sums", split="train[:3]") == texts(rows[:3])
        words = ["sft", f"--model={llama}", "--data=tfds://sums", "--eval-split=test"]
        words += ["--max-steps=8", "--learning-rate=0.01", "--samples=0"]
        assert main([*words, f"--output-dir={tmp_path / 'run'}"]) == 0
        steps = [*map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())]
        assert steps[-1]["loss"] < 0.8 * steps[0]["loss"]
        assert "val_loss" in steps[-1]


def test_a_class_of_tfds_is_its_name(tmp_path, texts, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    features = {
        "question": tfds.features.Text(),
        "answer": tfds.features.ClassLabel(names=["n", "y"]),
    }
    with tfds.core.registered.skip_registration():

        class Verdicts(tfds.core.GeneratorBasedBuilder):
            VERSION = "1.0.0"
            pkg_dir_path = tfds.core.Path(tmp_path)

            def _info(self):
                return tfds.core.DatasetInfo(
                    builder=self, features=tfds.features.FeaturesDict(features)
                )

            def _split_generators(self, manager):
                return {"train": self._generate_examples()}

            def _generate_examples(self):
                yield 0, {"question": "a", "answer": 1}

    builder = Verdicts(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare()
    assert texts(builder.data_dir) == texts(builder.as_data_source()) == ["a|y"]


@pytest.mark.parametrize(
    "make",
    [
        iter,
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).to_dict("list"),
        grain.MapDataset.source,
        lambda rows: grain.MapDataset.source(rows).to_iter_dataset(),
        lambda rows: {"test": rows[:1], "train": rows},
        lambda rows: [{key: np.bytes_(text) for key, text in row.items()} for row in rows],
    ],
)
def test_a_python_object_gives_its_rows(texts, make):
    assert texts(make(ROWS)) == EXPECTED


def test_a_dataframe_from_parquet_holds_chats_and_a_missing_cell_is_not_nan(tmp_path, ids):
    pd.DataFrame(tiny.chats(3)).to_parquet(tmp_path / "a.parquet")
    assert ids(pd.read_parquet(tmp_path / "a.parquet")) == ids(tiny.chats(3))
    with pytest.raises(kerasft.InputError, match="row 2: completion is null"):
        ids(pd.DataFrame([*ROWS, {"prompt": "c"}]))


def test_a_gap_in_a_dataframe_leaves_whole_numbers_whole(texts):
    frame = pd.DataFrame({"prompt": np.float32([0.1, 2]), "answer": [3, None]})
    assert texts(frame, skip_bad_rows=True) == ["0.1|3"]


def test_a_formatting_func_gives_a_text_or_any_layout(tmp_path, texts, ids):
    (path := tmp_path / "a.csv").write_text("x,y\na,b\nc,\n")
    assert texts(path, formatting_func=lambda row: f"{row['x']}={row['y']}") == ["|a=b", "|c="]
    chats = [tiny.chat("a", "A"), tiny.chat("c", "C")]
    assert ids(path, formatting_func=lambda r: tiny.chat(r["x"], r["x"].upper())) == ids(chats)
    with pytest.raises(kerasft.InputError, match="line 2: the result of formatting_func is null"):
        ids(path, formatting_func=lambda row: None)
    with pytest.raises(KeyError, match="formatting_func raised this for .*line 2"):
        ids(path, formatting_func=lambda row: row["z"])


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: 3, "Received: int"),
        (lambda: ["Once upon\na time"], "Give texts as rows"),
        (lambda: grain.MapDataset.source(ROWS).repeat(), "without end"),
        (lambda: "https://127.0.0.1/a.jsonl", "Download it"),
        (lambda: "nothing-*.jsonl", "matches no file"),
    ],
)
def test_what_is_not_data_is_refused(texts, make, complaint):
    with pytest.raises(kerasft.InputError, match=complaint):
        texts(make())

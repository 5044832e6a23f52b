"""A stream's pipeline, without a model."""

import collections
import gzip
import itertools
import json
import random

import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd
from hypothesis import given, settings
from hypothesis import strategies as st

import kerasft
from kerasft.data.sources import remote
from kerasft.data.streaming import pipeline, shards
from tests import bucket, tiny

ROWS, LENGTH = 2, 64


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    """So that a few hundred rows make many windows and pieces."""
    monkeypatch.setattr(pipeline, "_STEPS", 4)
    monkeypatch.setattr(shards, "_PIECE", 300)
    monkeypatch.setattr(remote, "_FIRST_PAUSE", 0)


def texts(count, first=0):
    draw = random.Random(first)
    return [{"text": f"{n} {tiny.sentence(draw)}"} for n in range(first, first + count)]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


WRITERS = {
    "jsonl": lambda path, rows: path.write_bytes(as_lines(rows)),
    "jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(as_lines(rows))),
    "jsonl.zst": lambda path, rows: path.write_bytes(zstd.compress(as_lines(rows))),
    "json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "csv": lambda path, rows: path.write_text("\n".join(["text", *(r["text"] for r in rows)])),
    "parquet": lambda path, rows: pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(rows), path, row_group_size=max(len(rows) // 8, 1)
    ),
}


def write_shards(folder, kind="jsonl", sizes=(70, 5, 40, 90)):
    folder.mkdir(parents=True, exist_ok=True)
    for number, size in enumerate(sizes):
        WRITERS[kind](folder / f"train-{number}.{kind}", texts(size, 100_000 * number))
    return folder


def load(source, tokenizer, **options):
    options = {"batch_size": ROWS, "max_length": LENGTH} | options
    return kerasft.load_dataset(source, tokenizer, streaming=True, **options)


def steps(stream, host=(0, 1), limit=10**6):
    return pipeline.steps(stream.pools, stream.weights, stream.packer, host, ROWS, limit)


def ids(step):
    return [[example.ids.tolist() for example in row.examples] for row in step]


def first_pass(stream, host=(0, 1)):
    rows = itertools.takewhile(
        lambda row: not row.passes, itertools.chain.from_iterable(steps(stream, host))
    )
    return [tuple(example.ids.tolist()) for row in rows for example in row.examples]


def whole(source, tokenizer, **options):
    data = kerasft.load_dataset(source, tokenizer, **{"max_length": LENGTH} | options)
    return [tuple(example.ids.tolist()) for example in data.examples]


@pytest.mark.parametrize("kind", WRITERS)
def test_a_pass_has_the_examples_of_a_whole_reading_and_resumes_anywhere(kind, tokenizer, tmp_path):
    folder = write_shards(tmp_path / "shards", kind)
    stream, expected = load(folder, tokenizer), whole(folder, tokenizer)
    assert first_pass(load(folder, tokenizer, shuffle=False)) == expected
    assert expected != first_pass(stream) != first_pass(load(folder, tokenizer, seed=1))
    assert sorted(first_pass(stream)) == sorted(expected)
    unbroken, seen = steps(stream, limit=50), []
    for step in unbroken:
        seen.append((ids(step), json.dumps(unbroken.get_state())))
    assert step[0].passes >= 1
    for done in range(0, 45, 3):
        (resumed := steps(stream, limit=5)).set_state(json.loads(seen[done][1]))
        assert [*map(ids, resumed)] == [rows for rows, _ in seen[done + 1 : done + 6]]


def test_hosts_together_give_each_example_once(tokenizer, tmp_path_factory):
    @settings(max_examples=12)
    @given(st.lists(st.integers(0, 40), max_size=6), st.integers(1, 4), st.integers(0, 9))
    def check(sizes, hosts, seed):
        folder = write_shards(tmp_path_factory.mktemp("shards"), sizes=[*sizes, 30])
        stream = load(folder, tokenizer, seed=seed)
        found = [each for host in range(hosts) for each in first_pass(stream, (host, hosts))]
        assert sorted(found) == sorted(whole(folder, tokenizer))

    check()


def test_rows_are_full_and_long_texts_lose_nothing(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_STEPS", 64)
    draw = random.Random(0)
    file = tiny.write_rows(
        tmp_path / "a.jsonl", [{"text": tiny.sentence(draw, 200)} for _ in range(300)]
    )
    stream = load(file, tokenizer)
    assert sorted(first_pass(stream)) == sorted(whole(file, tokenizer))
    fills = [sum(map(len, row.examples)) for step in steps(stream, limit=100) for row in step]
    assert max(fills) == LENGTH
    assert sum(fills) > 0.98 * LENGTH * len(fills)


def test_weights_are_each_sources_share_and_each_has_its_own_layout(tokenizer, tmp_path):
    chats = tiny.write_rows(tmp_path / "chats.jsonl", tiny.chats(5))
    stream = load([write_shards(tmp_path / "texts"), chats], tokenizer, weights=[3, 1])
    unbroken = steps(stream, limit=80)
    found = list(itertools.islice(unbroken, 70))
    are_chats = [not e.trained[1:].all() for step in found for row in step for e in row.examples]
    assert sum(are_chats) / len(are_chats) == pytest.approx(0.25, abs=0.02)
    (resumed := steps(stream, limit=10)).set_state(json.loads(json.dumps(unbroken.get_state())))
    assert [*map(ids, resumed)] == [*map(ids, unbroken)]


@pytest.fixture
def served(hub_server, tmp_path):
    def serve(kind, sizes):
        hub_server.repositories["datasets/org/corpus"] = write_shards(tmp_path / "hub", kind, sizes)
        return tmp_path / "hub"

    return serve


def bytes_read(server):
    return collections.Counter(
        (name, at) for name, first, stop in server.ranges for at in range(first, stop)
    )


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.zst", "parquet"])
def test_a_hub_that_drops_connections_gives_the_same_steps(kind, served, hub_server, tokenizer):
    folder, draw = served(kind, (400, 300)), random.Random(0)
    hub_server.drops = lambda size: size // 2 if size > 3000 or draw.random() < 0.3 else None
    stream, local = load("org/corpus", tokenizer), load(folder, tokenizer)
    assert stream.fingerprint == local.fingerprint
    assert [*map(ids, steps(stream, limit=90))] == [*map(ids, steps(local, limit=90))]
    hub_server.drops = lambda size: 0
    with pytest.raises(
        kerasft.InputError, match=r"org/corpus/train-\d.* could not be read from byte"
    ):
        load("org/corpus", tokenizer)


def test_only_what_is_needed_is_downloaded_and_nothing_twice(
    served, hub_server, tokenizer, monkeypatch
):
    monkeypatch.setattr(remote, "_LARGEST", 2**13)
    size = sum(path.stat().st_size for path in served("jsonl", [2000] * 3).iterdir())
    early = steps(load("org/corpus", tokenizer), limit=3)
    assert len([*early]) == 3
    assert len(bytes_read(hub_server)) < size / 4
    hub_server.ranges.clear()
    unbroken = steps(load("org/corpus", tokenizer), limit=480)
    collections.deque(unbroken, 0)
    assert set(bytes_read(hub_server).values()) == {1}
    assert len(bytes_read(hub_server)) > 0.7 * size
    stream = load("org/corpus", tokenizer)
    hub_server.ranges.clear()
    (resumed := steps(stream, limit=1)).set_state(unbroken.get_state())
    next(resumed)
    # A file's first bytes tell whether it is packed.
    later = [first for _, first, stop in hub_server.ranges if first or stop > 2**13]
    assert min(later) > 0.6 * size / 3


def test_shards_in_a_bucket(tokenizer, tmp_path, monkeypatch):
    import fsspec.config
    import gcsfs

    folder = write_shards(tmp_path / "shards", "jsonl.zst")
    with bucket.serve() as (objects, variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        address = variables["STORAGE_EMULATOR_HOST"]
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": address})
        objects |= {f"corpus/{path.name}": (path.read_bytes(), 1) for path in folder.iterdir()}
        objects["corpus/test-0.jsonl"] = b"{}", 1
        for source in "gs://bucket/corpus", "gs://bucket/corpus/train-*":
            assert first_pass(load(source, tokenizer)) == first_pass(load(folder, tokenizer))
        with pytest.raises(kerasft.InputError, match="matches no file"):
            load("gs://bucket/other", tokenizer)
        gcsfs.GCSFileSystem.clear_instance_cache()
    with pytest.raises(kerasft.InputError, match="--streaming"):
        kerasft.load_dataset("gs://bucket/corpus", tokenizer)


def test_a_bad_row_is_named_by_its_line_or_skipped(tokenizer, tmp_path):
    lines = as_lines(texts(600)).splitlines(keepends=True)
    lines[400:400], lines[500:500] = [b'{"text": "no end\n'], [b'{"text": "caf\xe9"}\n']
    (file := tmp_path / "a.jsonl").write_bytes(b"".join(lines))
    with pytest.raises(
        kerasft.InputError, match=r"(?s)a.jsonl, line 401: not valid.*--skip-bad-rows"
    ):
        first_pass(load(file, tokenizer))
    assert sorted(first_pass(load(file, tokenizer, skip_bad_rows=True))) == sorted(
        whole(texts(600), tokenizer)
    )


def test_what_cannot_be_streamed_is_refused(tokenizer, tmp_path):
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.preferences(4))
    (empty := tmp_path / "empty.jsonl").touch()
    for source, cause in (
        (texts(3), "Only files"),
        (pairs, "without streaming"),
        (empty, "is empty"),
    ):
        with pytest.raises(kerasft.InputError, match=cause):
            load(source, tokenizer)
    with pytest.raises(kerasft.InputError, match="cannot be split"):
        load(write_shards(tmp_path / "shards"), tokenizer).split(0.1)


def test_a_row_unlike_the_samples_is_read_by_its_own_layout_or_refused(tokenizer, tmp_path):
    (folder := tmp_path / "shards").mkdir()
    tiny.write_rows(folder / "a.jsonl", texts(20))
    tiny.write_rows(folder / "b.jsonl", tiny.chats(20))
    assert sorted(first_pass(load(folder, tokenizer))) == sorted(whole(folder, tokenizer))
    pair = {"prompt": "the cat", "completion": "sat"}
    for first, later, cause in (
        (pair, {"label": False}, "this row holds"),
        ({"text": "a"}, pair, "--columns"),
    ):
        file = tiny.write_rows(tmp_path / "a.jsonl", [first] * 300 + [first | later])
        with pytest.raises(kerasft.InputError, match=f"(?s)line 301: .*{cause}"):
            first_pass(load(file, tokenizer))

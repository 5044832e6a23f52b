import datetime
import os
import signal
import subprocess
import sys
import time

import pytest

import kerasft
from kerasft.data import cache, store, tokenizing
from kerasft.data.encoding import Encoder
from tests import tiny


@pytest.fixture
def load(tmp_path, tokenizer, monkeypatch):
    """Gives the fingerprint, and whether anything was tokenized."""
    monkeypatch.setenv("KERASFT_CACHE", str(tmp_path / "cache"))
    for module, name in (tokenizing, "SMALLEST_FILES"), (tokenizing, "FEWEST_ITEMS"):
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(store, "_SMALL", 1)
    calls, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *given: calls.append(1) or encode(*given))

    def run(source, **options):
        calls.clear()
        data = kerasft.load_dataset(source, tokenizer, **options)
        return [example.ids.tolist() for example in data.examples], bool(calls)

    return run


def test_the_same_content_is_tokenized_once_under_any_name(load, chats_file, caplog):
    chats_file.write_text(chats_file.read_text() + "oops\n")
    ids, worked = load(chats_file, skip_bad_rows=True)
    moved = chats_file.rename(chats_file.with_name("moved.jsonl"))
    assert worked
    assert load(moved, skip_bad_rows=True, batch_size=2, seed=1) == (ids, False)
    assert f"Skipped {moved}, line 25" in caplog.text
    with pytest.raises(kerasft.InputError, match="line 25"):
        load(moved)
    assert [load(tiny.chats(24)), load(tiny.chats(24))] == [(ids, True), (ids, False)]


def test_whatever_changes_the_tokens_changes_the_key(load, tmp_path, tokenizer):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"q": "cat", "a": "dog", "b": "mat"}])
    columns, seen = {"prompt": "q", "completion": "a"}, []
    dated = "{{ strftime_now('%Y') }}" + tiny.CHATML

    def edit_in_place():
        before = path.stat()
        path.write_text(path.read_text().replace("cat", "red"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    for change in (
        list,
        edit_in_place,
        lambda: columns.update(completion="b"),
        lambda: tokenizer.add_tokens(["mat"]),
        lambda: setattr(tokenizer, "chat_template", dated),
        lambda: setattr(tokenizer, "date", datetime.date(2001, 2, 3)),
    ):
        change()
        seen.append(str(load(path, columns=columns)[0]))
    assert len(set(seen)) == len(seen)


def test_a_large_files_digest_is_remembered_until_it_is_touched(load, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", 0)
    (path := tmp_path / "large").write_bytes(bytes(2**24))
    before, first = path.stat(), cache.file_digest(path)
    assert [first in note.read_text() for note in cache.root().glob("notes/*")] == [True]
    time.sleep(0.02)
    path.write_bytes(b"1" * 2**24)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.file_digest(path) != first


def test_rows_that_can_be_read_only_once_are_not_used_up_for_a_key(load):
    class Bar:
        rows = iter(tiny.chats(5))

        def __iter__(self):
            yield from self.rows

        def __len__(self):
            return 5

    assert load(Bar())[0] == load(tiny.chats(5))[0]


def test_a_damaged_entry_is_made_again(load, chats_file, caplog):
    ids, _ = load(chats_file)
    (path,) = cache.root().glob("*/trained")
    path.write_bytes(path.read_bytes()[:-1])
    assert [load(chats_file), load(chats_file)] == [(ids, True), (ids, False)]
    assert "is damaged" in caplog.text


def test_a_cache_that_cannot_be_written_is_reported(load, chats_file, monkeypatch, caplog):
    monkeypatch.setenv("KERASFT_CACHE", str(chats_file))
    assert len(load(chats_file)[0]) == 24
    assert "Set KERASFT_CACHE" in caplog.text


HELD = """
import sys
from kerasft.cli import main
from kerasft.data import store, tokenizing

def finish(*given, finish=store.Writer.finish):
    print("holding", file=sys.stderr, flush=True)
    sys.stdin.readline()
    finish(*given)

tokenizing.SMALLEST_FILES, store.Writer.finish = 1, finish
main(["inspect", "--json", *sys.argv[1:]])
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_second_run_waits_for_the_first_and_outlives_it(load, llama, chats_file, killed):
    def start(awaited):
        command = [sys.executable, "-c", HELD, f"--model={llama}", f"--data={chats_file}"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(command, text=True, **pipes)
        assert process.stderr.readline().startswith(awaited)
        return process

    first, second = start("holding"), start("Waiting for another process")
    if killed:
        first.send_signal(signal.SIGKILL)
    first.communicate("\n")
    output, said = second.communicate("\n")
    assert ("holding" in said, "from the cache" in said) == (killed, not killed)
    ids, worked = load(chats_file)
    assert (worked, len(output.splitlines())) == (False, 24)
    assert ids == load(iter(tiny.chats(24)))[0]
    assert not list(cache.root().glob("*.partial"))

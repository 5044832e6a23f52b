"""Several processes tokenize a source as one does."""

import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import kerasft
from kerasft.data import tokenizing
from kerasft.data.workers import dividing, processes
from kerasft.formats.preset import Preset
from tests import tiny


@pytest.fixture
def both_ways(monkeypatch):
    """Gives what one process makes of a source, and what three make of it in small pieces."""

    def load(source, tokenizer, **options):
        alone = kerasft.load_dataset(source, tokenizer, **options)
        with monkeypatch.context() as patch:
            patch.setattr(dividing, "BYTES_FOR_A_WORKER", 100)
            patch.setattr(dividing, "PIECE", 2000)
            patch.setattr(processes, "cores", lambda: 2)
            patch.setattr(tokenizing, "fill", None)
            patch.setattr("kerasft.data.reading.Reader._survey", None)
            return alone, kerasft.load_dataset(source, tokenizer, **options)

    return load


def assert_same(one, other):
    assert (one.fingerprint, one.corpus.findings) == (other.fingerprint, other.corpus.findings)
    for name in "records", "follows":
        assert np.array_equal(*(getattr(d.corpus.records.stores[0], name) for d in (one, other)))


def test_lines_with_bad_rows_and_a_template_of_ones_own(both_ways, tokenizer, tmp_path):
    rows = [*tiny.chats(150), tiny.chat("say <|end|> <mine>", "no") | {"id": 7}, *tiny.chats(50, 1)]
    lines = [json.dumps(row, indent=2 if n == 90 else None) for n, row in enumerate(rows)]
    lines[40:40], lines[160:160] = ['{"messages": 3}', ""], ['{"messages": [']
    (tmp_path / "a.jsonl").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode())
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress("\n".join(lines[:60]).encode()))
    tokenizer.add_tokens(["<mine>"])
    tokenizer.chat_template = "{{ strftime_now('%Y') }}" + tiny.CHATML
    alone, divided = both_ways(tmp_path, tokenizer, skip_bad_rows=True)
    assert_same(alone, divided)
    assert (divided.corpus.findings[0].bad_rows, divided.corpus.findings[0].unused_columns) == (
        3,
        ["id"],
    )


def test_row_groups_and_whole_tables_for_an_encoder_decoder(both_ways, t5, tmp_path):
    table = pyarrow.Table.from_pylist(tiny.pairs(400))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=40)
    (tmp_path / "b.csv").write_text("A title\nprompt;completion\nthe cat;sat\n")
    assert_same(*both_ways(tmp_path / "*.*", Preset(t5).tokenizer))


def test_a_fault_is_named_as_one_process_names_it(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(dividing, "BYTES_FOR_A_WORKER", 5000)
    monkeypatch.setattr(processes, "cores", lambda: 2)
    file = tiny.write_rows(tmp_path / "a.jsonl", [*tiny.chats(150), {"messages": 3}])
    assert dividing.workers_for([kerasft.data.sources.files.File("a", file)], True) == 2
    with pytest.raises(kerasft.InputError, match="a.jsonl, line 151: messages"):
        kerasft.load_dataset(file, tokenizer)

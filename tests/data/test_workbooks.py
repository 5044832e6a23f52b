"""A workbook, or a file packed with Zstandard, gives the examples of the plain file."""

import datetime
import json

import openpyxl
import pytest
from backports import zstd

import kerasft
from tests import tiny

HEADER, ROWS = ["Prompt", "completion"], [["the cat", 'sat,\n"ran"'], ["é?", "a; b"]]


def examples(source, tokenizer, **options):
    return [e.ids.tolist() for e in kerasft.load_dataset(source, tokenizer, **options).examples]


def as_rows(cells):
    return [{"prompt": prompt, "completion": completion} for prompt, completion in cells]


def save(path, hidden=(), **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "sheets",
    [
        {"Data": [HEADER, *ROWS]},
        {
            "Data": [
                ["Our questions"],
                [],
                *([None, *row] for row in (HEADER, ROWS[0], [], ROWS[1])),
            ]
        },
        {"Notes": [["Read me"], ["first"]], "Data": [HEADER, *ROWS]},
        {"Test": [HEADER, ["a", "b"]], "Train": [HEADER, *ROWS]},
        {"Old": [HEADER, ["a", "b"]], "Data": [HEADER, *ROWS], "hidden": ["Old"]},
    ],
)
def test_a_sheet_as_people_keep_it(sheets, tokenizer, tmp_path):
    found = examples(save(tmp_path / "a.XLSX", **sheets), tokenizer)
    assert found == examples(as_rows(ROWS), tokenizer)


def test_numbers_and_dates_are_trained_as_they_are_shown(tokenizer, tmp_path):
    cells = [[42, 0.1 + 0.2], [datetime.date(2026, 3, 4), True], [12345678901234, 1.5]]
    shown = [["42", "0.3"], ["2026-03-04", "TRUE"], ["12345678901234", "1.5"]]
    file = save(tmp_path / "a.xlsx", Data=cells)
    options = {"header": False, "columns": {"prompt": "1", "completion": "2"}}
    assert examples(file, tokenizer, **options) == examples(as_rows(shown), tokenizer)


def test_a_sheet_is_chosen_as_a_split_and_a_bad_row_is_named(tokenizer, tmp_path):
    chats = [["messages"], ['[{"role": "user", "content": "a"}, {"role": "x", "content": "b"}]']]
    file = save(tmp_path / "a.xlsx", May=[HEADER, *ROWS], June=[["A title"], [], *chats])
    assert examples(file, tokenizer, split="may") == examples(as_rows(ROWS), tokenizer)
    mistakes = {
        None: "'May', 'June'. Choose one",
        "July": "no sheet named",
        "June": "a.xlsx, row 4",
    }
    for split, cause in mistakes.items():
        with pytest.raises(kerasft.InputError, match=cause):
            examples(file, tokenizer, split=split)


def test_in_a_folder_a_copy_is_not_read_twice(tokenizer, tmp_path):
    save(tmp_path / "a.xlsx", Data=[HEADER, *ROWS])
    (tmp_path / "~$a.xlsx").write_bytes(b"Excel's lock")
    expected = examples(as_rows(ROWS), tokenizer)
    assert examples(tmp_path, tokenizer) == expected
    plain = tiny.write_rows(tmp_path / "a.jsonl", as_rows(ROWS))
    (tmp_path / "a.jsonl.zst").write_bytes(zstd.compress(plain.read_bytes()))
    assert examples(tmp_path, tokenizer) == expected


def test_zstandard_in_several_frames_with_a_long_window(tokenizer, tmp_path):
    frames = []
    for row in as_rows(ROWS):
        packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
        frames.append(packer.compress(f"{json.dumps(row)}\n".encode()) + packer.flush())
    (file := tmp_path / "a.jsonl.zst").write_bytes(b"".join(frames))
    assert examples(file, tokenizer) == examples(as_rows(ROWS), tokenizer)
    file.write_bytes(b"".join(frames)[:-5])
    with pytest.raises(kerasft.InputError, match="cannot be unpacked"):
        examples(file, tokenizer)


def test_a_workbook_is_its_split_whatever_the_other_splits_are(tokenizer, tmp_path):
    save(tmp_path / "train.xlsx", Data=[HEADER, *ROWS])
    (tmp_path / "test.csv").write_text("prompt,completion\na,b\n")
    assert examples(tmp_path, tokenizer) == examples(as_rows(ROWS), tokenizer)

"""Pictures as people have them, and where they land among the tokens."""

import base64
import gc
import io
import json

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

import kerasft
from kerasft.data import tokenizing
from kerasft.data.pictures import batching, picture, views
from kerasft.data.pictures.picture import Picture
from kerasft.data.sources.base import Row
from kerasft.data.workers import dividing
from kerasft.formats.preset import Preset
from tests import tiny, tiny_vision
from tests.tiny_vision import asking

IMAGE, OTHER = tiny_vision.picture(0), tiny_vision.picture(1, 9, 30)
REPLY = {"role": "assistant", "content": "a cat"}
PAIR = {"prompt": "the dog", "completion": "a cat"}


@pytest.fixture
def tokenizer(tmp_path):
    return Preset(tiny_vision.write_text_files("qwen3_vl", tmp_path / "model")).tokenizer


def saved(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def pixels(content):
    found = Picture.of(content, "image", None)
    assert found.pixels().size == (found.width, found.height)
    return np.asarray(found.pixels(), int)


def first_batch(source, tokenizer, **options):
    batch = kerasft.load_dataset(source, tokenizer, shuffle=False, **options).batch(0)
    return batch.token_ids.tolist(), batch.target_weights.tolist(), batch.pictures.pixels.tolist()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_picture_is_turned_upright(kind, orientation, turns):
    (exif := Image.Exif())[0x0112] = orientation
    stored = Image.fromarray(np.rot90(np.asarray(IMAGE), turns))
    options = {"quality": 100, "subsampling": 0, "lossless": True} if kind != "TIFF" else {}
    content = saved(stored, kind, exif=exif, **options)
    for given in content, Image.open(io.BytesIO(content)):
        np.testing.assert_allclose(pixels(given), np.asarray(IMAGE), atol=4 * (kind == "JPEG"))


def test_every_mode_gives_the_colours_that_a_viewer_shows():
    grey = np.array([[0, 64], [128, 255]], np.uint8)
    expected = np.stack([grey] * 3, -1)
    deep, plain = Image.fromarray(grey.astype(np.uint16) * 257), Image.fromarray(grey)
    clear = Image.fromarray(np.stack([0 * grey] * 3 + [255 - grey], -1))
    palette = Image.fromarray(np.arange(4, dtype=np.uint8).reshape(2, 2))
    palette.putpalette([0] * 3 + [64] * 3 + [128] * 3 + [7] * 3)
    files = [saved(each) for each in (plain, deep, clear, clear.convert("LA"))]
    files += [saved(palette, transparency=3), saved(palette, "GIF", transparency=3)]
    files += [saved(plain.convert("CMYK"), "TIFF"), saved(deep, "TIFF"), saved(deep, "PPM")]
    for given in *files, deep, clear:
        np.testing.assert_array_equal(pixels(given), expected)


def test_every_way_to_give_a_picture_is_the_same_example(tokenizer, tmp_path, monkeypatch):
    content, folder = saved(IMAGE), tmp_path / "data"
    (folder / "in").mkdir(parents=True)
    (path := folder / "in" / "a cat.png").write_bytes(content)
    url = "data:image/png;base64," + (encoded := base64.b64encode(content).decode())
    text = {"type": "text", "text": "the dog"}
    parts = [
        {"type": "image", "path": "in/a cat.png"},
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "image", "source": {"type": "base64", "data": encoded}},
    ]
    tagged = [{"from": "human", "value": "<image>the dog"}, {"from": "gpt", "value": "a cat"}]
    rows = [
        *({"messages": [{"role": "user", "content": [part, text]}, REPLY]} for part in parts),
        {"messages": [asking(None, "the dog"), REPLY], "images": [str(path)]},
        {"conversations": tagged, "image": path.as_uri()},
        PAIR | {"Image Path": "in/a cat.png"},
        PAIR | {"image": url},
    ]
    sources = [tiny.write_rows(folder / f"{n}.jsonl", [row]) for n, row in enumerate(rows)]
    (table := folder / "rows.csv").write_text(
        "prompt;completion;images\nthe dog;a cat;['in/a cat.png']\n"
    )
    for name, value in ("bytes", content), ("struct", {"bytes": content, "path": "gone.png"}):
        sources.append(folder / f"{name}.parquet")
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist([PAIR | {"image": value}]), sources[-1]
        )
    sources += [table, *([PAIR | {"image": each}] for each in (IMAGE, content, path))]
    sources.append(PAIR | {"image": content} for _ in range(1))
    sources.append([PAIR | {"image": saved(IMAGE, "BMP")}])
    monkeypatch.chdir(tmp_path)
    expected = first_batch([{"messages": [asking(IMAGE, "the dog"), REPLY]}], tokenizer)
    for source in sources:
        assert first_batch(source, tokenizer) == expected, source
    assert first_batch([PAIR | {"photo": IMAGE}], tokenizer, columns={"image": "photo"}) == expected
    with pytest.raises(kerasft.InputError, match='has a picture in "foto"'):
        kerasft.load_dataset([PAIR | {"photo": IMAGE}], tokenizer, columns={"image": "foto"})


def test_pictures_can_be_left_out_for_any_model(tokenizer, llama):
    rows = [PAIR | {"image": "gone.png"}, {"messages": [asking(IMAGE, "the dog"), REPLY]}]
    rows.append({"prompt": "<image>the dog", "completion": "a cat", "images": ["gone.png"]})
    for own in tokenizer, Preset(llama).tokenizer:
        expected = kerasft.load_dataset([PAIR], own).content
        found = (kerasft.load_dataset([row], own, columns={"image": "none"}) for row in rows)
        assert {data.content for data in found} == {expected}


def test_a_stream_refuses_a_picture_that_comes_late(tokenizer, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [PAIR])
    late = [(0, Row("line 300", PAIR | {"image": "a.png"})), None]
    columns = {"prompt": "prompt", "completion": "completion"}
    stream = kerasft.load_dataset(path, tokenizer, streaming=True, columns=columns)
    with pytest.raises(kerasft.InputError, match="line 300: this row has a picture"):
        stream.packer.window(iter(late), 99, [0])
    stream = kerasft.load_dataset(path, tokenizer, streaming=True, columns={"image": "none"})
    assert len(stream.packer.window(iter(late), 99, [0]).rows) == 1


def test_either_copy_of_a_picture_serves_both(tokenizer, tmp_path):
    paths, image = [tmp_path / "a.png", tmp_path / "b.png"], tiny_vision.picture(31)
    for gone in paths:
        for path in paths:
            image.save(path)
        both = [kerasft.load_dataset([PAIR | {"image": path}], tokenizer) for path in paths]
        gone.unlink()
        assert all(data.batch(0).pictures.pixels.any() for data in both)


def test_only_replies_train_and_a_spelled_picture_token_stays_text(tokenizer):
    turns = [asking("the <|image_pad|> ", IMAGE, " dog"), REPLY, asking(OTHER), REPLY]
    data = kerasft.load_dataset([{"messages": turns}], tokenizer)
    (example,), token = data.examples, tokenizer.backend.token_to_id("<|image_pad|>")
    assert tiny.trained_text(example, tokenizer) == ["a cat<|end|>"] * 2
    assert token not in example.ids
    assert [view.grid for _, _, view in views.runs(example.ids)] == [(2, 3), (4, 1)]
    assert (data.batch(0).token_ids == token).sum() == 6 + 4


def test_a_template_that_knows_no_pictures_gets_their_tokens_in_its_text(tokenizer):
    expected = first_batch(rows := [PAIR | {"image": IMAGE}], tokenizer)
    tokenizer.chat_template = tiny.CHATML
    assert first_batch(rows, tokenizer) == expected


@pytest.mark.parametrize(
    ("image", "complaint"),
    [
        ("gone.png", "there is no picture .*gone.png"),
        (".", "there is no picture"),
        ("short.png", "short.png is a broken picture"),
        ("short.jpg", "short.jpg is a broken picture"),
        ("rows.jsonl", "rows.jsonl is not a picture"),
        ("large.png", "large.png has 40 by 40 pixels"),
        ("floats.tiff", "floats.tiff has floating-point pixels"),
        ("ADDRESS/cat.png", "fetches no URL"),
        ("data:image/png;base64,A", "a whole data URL"),
        ([[1, 2]], r"image\[0\] is \[1, 2\]"),
        ("thin.png", "at most 200 times"),
    ],
)
def test_a_bad_picture_is_a_bad_row_with_its_line(
    image, complaint, tokenizer, tmp_path, monkeypatch, hub_server
):
    monkeypatch.setattr(picture, "MOST_PIXELS", 1000)
    files = {"good.png": saved(IMAGE), "short.png": saved(IMAGE)[:300]}
    files |= {"short.jpg": saved(IMAGE, "JPEG")[:-60], "large.png": saved(IMAGE.resize((40, 40)))}
    files |= {"floats.tiff": saved(IMAGE.convert("F"), "TIFF")}
    for name, content in (files | {"thin.png": saved(IMAGE.resize((300, 1)))}).items():
        (tmp_path / name).write_bytes(content)
    image = json.loads(json.dumps(image).replace("ADDRESS", hub_server.address))
    rows = [PAIR | {"image": "good.png"}, PAIR | {"image": image}]
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    for load in kerasft.load_dataset, kerasft.load_prompts:
        with pytest.raises(kerasft.InputError, match=f"(?s)rows.jsonl, line 2: .*{complaint}"):
            load(path, tokenizer)
        assert len(load(path, tokenizer, skip_bad_rows=True).examples) == 1
    assert not hub_server.asked


def test_pictures_and_their_places_must_match(tokenizer, llama):
    row = {"messages": [asking(None, "the dog", None), REPLY], "images": [IMAGE]}
    with pytest.raises(
        kerasft.InputError, match="has 1 picture, and its messages have places for 2"
    ):
        kerasft.load_dataset([row], tokenizer)
    with pytest.raises(kerasft.InputError, match="in a user's turn"):
        kerasft.load_dataset(
            [{"messages": [asking("a"), asking(IMAGE) | {"role": "gpt"}]}], tokenizer
        )
    with pytest.raises(kerasft.InputError, match=r"content\[0\] is a picture"):
        kerasft.load_dataset([{"messages": [asking(IMAGE), REPLY]}], Preset(llama).tokenizer)


def test_data_from_the_hub_cannot_name_a_local_file(tokenizer, tmp_path, hub_server):
    IMAGE.save(private := tmp_path / "private.png")
    (folder := tmp_path / "set").mkdir()
    tiny.write_rows(folder / "train.jsonl", [PAIR | {"image": str(private)}])
    hub_server.repositories["datasets/org/set"] = folder
    for streaming in False, True:
        with pytest.raises(kerasft.InputError, match="cannot name a file here"):
            kerasft.load_dataset("hf://datasets/org/set", tokenizer, streaming=streaming)


def test_a_changed_picture_is_noticed_by_a_step_the_cache_and_the_fingerprint(
    tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setattr(tokenizing, "SMALLEST_FILES", 0)
    monkeypatch.setattr(dividing, "BYTES_FOR_A_WORKER", 50)
    path = tiny.write_rows(tmp_path / "rows.jsonl", [PAIR, PAIR | {"image": "a.png"}])
    assert len(kerasft.load_dataset(path, tokenizer, skip_bad_rows=True).examples) == 1
    monkeypatch.setattr(dividing, "BYTES_FOR_A_WORKER", 2**22)
    tiny_vision.picture(6).save(tmp_path / "a.png")
    first = kerasft.load_dataset(path, tokenizer, skip_bad_rows=True)
    assert first.fingerprint == kerasft.load_dataset(path, tokenizer).fingerprint
    tiny_vision.picture(5).save(tmp_path / "a.png")
    with pytest.raises(kerasft.InputError, match=r"a\.png has changed"):
        first.batch(0)
    assert first.fingerprint != kerasft.load_dataset(path, tokenizer).fingerprint


def test_ids_without_their_dataset_are_refused(tokenizer):
    batch = kerasft.load_dataset([PAIR | {"image": tiny_vision.picture(77)}], tokenizer).rows(
        0, [0]
    )
    gc.collect()
    with pytest.raises(kerasft.InputError, match="no longer loaded"):
        batching.attached(batch)


def test_a_cut_through_a_picture_leaves_it_out(tokenizer):
    rows = [{"messages": [asking(IMAGE), REPLY, asking(OTHER), REPLY]}]
    (_, (start, stop, _)) = views.runs(kerasft.load_dataset(rows, tokenizer).examples[0].ids)
    for length in range(start, stop + 1):
        batch = kerasft.load_dataset(rows, tokenizer, max_length=length).batch(0)
        assert (batch.pictures.sources > 0).sum() == 6 + 4 * (length == stop)
        assert min(batch.token_ids.min(), batch.target_ids.min()) >= 0


def test_changed_settings_are_used_saved_and_checked(tokenizer, tmp_path, llama):
    tokenizer.configure_pictures(min_pixels=64, max_pixels=128)
    (example,) = (data := kerasft.load_dataset([PAIR | {"image": IMAGE}], tokenizer)).examples
    assert ((example.ids < 0).sum(), data.pictures.largest_view) == (1, 1)
    assert json.loads(tokenizer.texts()["preprocessor_config.json"])["max_pixels"] == 128
    for settings, complaint in [
        ({"max_pixel": 9}, "no setting 'max_pixel'.*max_pixels"),
        ({"max_pixels": "many"}, 'max_pixels = "many". Expected a whole number'),
        ({"do_resize": False}, "does not implement"),
    ]:
        with pytest.raises(kerasft.InputError, match=complaint):
            tokenizer.configure_pictures(**settings)
    with pytest.raises(kerasft.InputError, match="takes no pictures"):
        Preset(llama).tokenizer.configure_pictures(max_pixels=9)

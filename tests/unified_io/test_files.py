"""Unified-IO 2's configs, tensors and tokenizer, in both of the authors' formats."""

import json
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import kerasft
from kerasft.backbones.unified_io import UnifiedIO
from kerasft.families import family_of, unified_io
from kerasft.formats.naming import Named
from kerasft.formats.preset import Preset
from kerasft.formats.t5x import as_unified_io
from kerasft.planning import hardware
from tests import tiny, tiny_t5
from tests.unified_io import small


def spec_of(config):
    return family_of(config := unified_io.completed(config)).spec(config)


def test_every_tensor_of_the_large_model_is_accounted_for():
    config, built = unified_io.completed(small.released("large")), []
    jax.eval_shape(lambda: built.append(UnifiedIO(config, "bfloat16", hardware.CPU)))
    wanted = (Named.of(weight, built[0].family) for weight in built[0].base_weights())
    ours = {name: named.stored_shape for named in wanted for name in named.names.flat}
    theirs = {name: tuple(shape) for _, _, name, shape in small.listed("large")}
    unused = {name for name in theirs if re.search(built[0].family.buffers, name)}
    assert ours == {name: shape for name, shape in theirs.items() if name not in unused}
    assert {name.split(".")[3] for name in unused} == {"encoder", "quant_conv"}
    assert (len(ours), len(unused)) == (1395, 230)
    assert sum(map(math.prod, theirs.values())) == 1_080_595_919


def test_the_large_t5x_checkpoint_gives_the_ports_names_and_config():
    def array(shape):
        return SimpleNamespace(shape=shape, dtype=np.dtype("float32"), require_whole=lambda: None)

    arrays = {name: array(shape) for name, shape, _, _ in small.listed("large")}
    found = {n: (t.name, t.shape) for n, t in as_unified_io.tensors(arrays, Path()).items()}
    assert found == {name: (own, tuple(shape)) for own, _, name, shape in small.listed("large")}
    config, released = as_unified_io.config(arrays, Path()), small.released("large")
    assert {
        name: released[name] | section for name, section in config.items()
    }.items() <= released.items()
    assert spec_of(config) == spec_of(released)


def test_a_t5x_checkpoint_reads_as_the_port_converts_it(checkpoint, saved):
    preset = Preset(checkpoint)
    assert preset.spec == Preset(saved).spec
    stored = preset.weights()
    assert stored.keys() == small.tensors().keys()
    for name, expected in small.tensors().items():
        found = stored[name].map()[(slice(None),) * expected.ndim]
        np.testing.assert_array_equal(found.astype(np.float32), expected, name)


def test_a_checkpoint_that_lacks_a_modality_is_refused_by_name(tmp_path):
    values = {n: x for n, x in small.parameters().items() if "audio_history" not in n}
    with pytest.raises(kerasft.InputError, match="has no input_encoders_audio_history/.*modality"):
        Preset(tiny_t5.write_t5x_file(tmp_path / "checkpoint", values))


@pytest.mark.parametrize(
    ("section", "name", "value"),
    [
        ("t5_config", "decoder_xattention_internval", 2),
        ("t5_config", "default_image_vit_size", [224, 224]),
        ("t5_config", "dropout_rate", 0.1),
        ("image_vit_cfg", "head_dim", 32),
        ("audio_history_cfg", "xattention_index", [0]),
        ("image_vqgan", "n_embed", 71),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(section, name, value):
    with pytest.raises(kerasft.InputError, match=re.escape(f"{section}.{name} = {value}")):
        spec_of(small.CONFIG | {section: small.CONFIG[section] | {name: value}})


def test_the_tokenizer_gives_the_ports_ids_and_is_saved_whole(checkpoint, saved, tmp_path):
    (preset := Preset(checkpoint)).take_tokenizer(saved / "tokenizer.model")
    preset.tokenizer.save(tmp_path)
    (again := Preset(checkpoint)).take_tokenizer(tmp_path)
    for text, ids in json.loads(small.port()["texts"].item()):
        for tokenizer in preset.tokenizer, again.tokenizer, Preset(saved).tokenizer:
            assert (tokenizer.encode(text), tokenizer.decode(ids)) == ([*ids, 1], text)


def test_another_tokenizer_is_refused(checkpoint, saved, tmp_path):
    tiny.write_tokenizer(tmp_path)
    with pytest.raises(kerasft.InputError, match="lacks Unified-IO 2's own tokens.*Llama"):
        Preset(checkpoint).take_tokenizer(tmp_path)
    # Llama's repositories have both files.
    shutil.copy(saved / "tokenizer.model", tmp_path)
    (preset := Preset(checkpoint)).take_tokenizer(tmp_path)
    assert preset.tokenizer.encode(small.ANSWER) == small.port()["answer"].tolist()


@pytest.mark.exhaustive
def test_an_export_of_a_t5x_checkpoint_is_what_the_port_saves(checkpoint, tmp_path):
    kerasft.Seq2SeqLM.from_preset(checkpoint).export_to_transformers(tmp_path, dtype="float32")
    found = {name: x.astype(np.float32) for name, x in tiny.read_tensors(tmp_path).items()}
    np.testing.assert_equal(found, small.tensors())
    config, known = json.loads((tmp_path / "config.json").read_text()), small.released("large")
    assert all(section.keys() <= known[name].keys() for name, section in config.items())
    assert spec_of(config) == spec_of(small.CONFIG)

"""The page's commands and program run, with the small model in place of the real ones."""

import shlex
import shutil

import pytest
import soundfile

from kerasft.cli import main
from tests import snippets
from tests.unified_io import small

PAGE = "docs/unified-io.md"
pytestmark = pytest.mark.exhaustive


@pytest.fixture
def folder(checkpoint, saved, tmp_path, monkeypatch):
    (tmp_path / "large-3m").symlink_to(checkpoint)
    shutil.copytree(saved, tmp_path / "allenai" / "uio2-large")
    shutil.move(tmp_path / "allenai" / "uio2-large" / "tokenizer.model", tmp_path)
    small.picture(20, 90).save(tmp_path / "cat.png")
    soundfile.write(tmp_path / "dogs.wav", small.sound(1), 16_000)
    (tmp_path / "senses.jsonl").write_text(*snippets.blocks(PAGE, "json"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_commands(folder):
    for line in "".join(snippets.blocks(PAGE, "sh")).splitlines():
        assert main(shlex.split(line)[1:]) == 0, line
    assert (folder / "drawn.png").exists()
    assert (folder / "tuned-uio" / "model.safetensors").exists()
    # The adapter names its base, and its card no class of another library.
    assert not (folder / "runs/uio/model/base").exists()
    assert "ModelFor" not in (folder / "runs/uio/model/README.md").read_text()


def test_the_program(folder):
    snippets.run_python(*snippets.blocks(PAGE, "python"), folder)
    assert soundfile.info(folder / "made.wav").duration == 4.08

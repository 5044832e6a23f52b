"""The docs' commands and programs run, with a small model in place of the real one."""

import re
import shlex

import keras
import pytest

from kerasft.cli import build_parser, main
from tests import snippets, tiny, tiny_t5

MODEL = re.compile(r"(hf://)?HuggingFaceTB/SmolLM2-135M-Instruct")
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in snippets.ROOT.glob("docs/*.md"))]
# Its examples need the extra, so tests/keras_nlp runs them.
KERAS_NLP_PAGE = "docs/keras-nlp.md"
RUN_HERE = [page for page in PAGES if page != KERAS_NLP_PAGE]


@pytest.fixture
def folder(tmp_path, llama, monkeypatch):
    tiny.write_rows(tmp_path / "chats.jsonl", tiny.chats(10))
    questions = [{"question": row["prompt"], "answer": row["completion"]} for row in tiny.pairs(4)]
    tiny.write_rows(tmp_path / "questions.jsonl", questions)
    tiny.write_rows(tmp_path / "preferences.jsonl", tiny.preferences(6))
    (tmp_path / "book.txt").write_text("\n".join(row["prompt"] for row in tiny.pairs(60)))
    (tmp_path / "examples").mkdir()
    for path in snippets.ROOT.glob("examples/*.*"):
        (tmp_path / "examples" / path.name).write_text(MODEL.sub(str(llama), path.read_text()))
    tiny_t5.write_t5x_folder(tmp_path / "checkpoint_1000", tiny_t5.parameters())
    # A folder of that name comes before the hub's.
    (tmp_path / "google").mkdir()
    tiny_t5.write(tmp_path / "google" / "flan-t5-small")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def commands(page):
    lines = "".join(snippets.blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("kerasft ")]


@pytest.mark.parametrize("page", [page for page in RUN_HERE if commands(page)])
def test_a_pages_commands_run_in_order(page, folder, llama):
    for line in commands(page):
        assert main(shlex.split(MODEL.sub(str(llama), line), comments=True)[1:]) == 0, line


@pytest.mark.parametrize("page", [page for page in RUN_HERE if snippets.blocks(page, "python")])
def test_a_pages_python_runs_in_order(page, folder, llama):
    code = MODEL.sub(str(llama), "\n".join(snippets.blocks(page, "python")))
    assert isinstance(snippets.run_python(code, folder)["model"], keras.Model)


def test_the_example_program_lowers_its_held_out_loss(folder):
    names = snippets.run_python((folder / "examples" / "lora.py").read_text(), folder)
    assert names["after"] < names["before"]


def test_the_example_of_a_loss_raises_its_margin(folder):
    names = snippets.run_python((folder / "examples" / "own_loss.py").read_text(), folder)
    assert names["margins"][-1] > names["margins"][0] + 1e-3


def test_every_flag_is_documented_and_every_link_leads_somewhere():
    reference = (snippets.ROOT / "docs" / "commands.md").read_text()
    for name, command in build_parser().commands.items():
        flags = set(re.findall(r"--(?:no-)?([a-z-]+)", command.format_help())) - {"help"}
        assert f"kerasft {name}" in reference
        assert not flags - set(re.findall(r"--(?:no-)?([a-z-]+)", reference))
    for page in (snippets.ROOT / page for page in PAGES):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)

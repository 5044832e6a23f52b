"""The docs' commands and programs run, with a small model in place of the real one."""

import ast
import re
import shlex
import shutil

import keras
import pytest

from kerasft.cli import COMMANDS, main
from tests import local_tasks, snippets, tiny, tiny_t5, tiny_vision

MODEL = re.compile(r"(hf://)?HuggingFaceTB/SmolLM2-135M-Instruct")
PAGES = [str(p.relative_to(snippets.ROOT)) for p in sorted(snippets.ROOT.glob("docs/*.md"))]
PAGES += ["README.md", "CONTRIBUTING.md"]
# Its examples need the extra, so tests/keras_nlp runs them.
KERAS_NLP_PAGE = "docs/keras-nlp.md"
# tests/unified_io runs that page's.
RUN_HERE = [page for page in PAGES if page not in (KERAS_NLP_PAGE, "docs/unified-io.md")]


@pytest.fixture
def folder(tmp_path, llama, monkeypatch, request):
    if "docs/pictures.md" in request.node.name:
        (tmp_path / "HuggingFaceTB").mkdir()
        tiny_vision.write("idefics3", tmp_path / "HuggingFaceTB" / "SmolVLM-256M-Instruct")
        tiny_vision.picture(0).save(tmp_path / "cat.png")
        rows = [row | {"image": "cat.png"} for row in tiny.pairs(2)]
        tiny.write_rows(tmp_path / "pictures.jsonl", rows)
    tiny.write_rows(tmp_path / "chats.jsonl", tiny.chats(10))
    questions = [{"question": row["prompt"], "answer": row["completion"]} for row in tiny.pairs(4)]
    tiny.write_rows(tmp_path / "questions.jsonl", questions)
    tiny.write_rows(tmp_path / "preferences.jsonl", tiny.preferences(6))
    tiny.write_rows(tmp_path / "tickets.jsonl", tiny.tickets(12))
    (tmp_path / "book.txt").write_text("\n".join(row["prompt"] for row in tiny.pairs(60)))
    shutil.copy(local_tasks.write(tmp_path / "tasks")["choosing"], tmp_path / "my_task.yaml")
    (tmp_path / "examples").mkdir()
    for path in snippets.ROOT.glob("examples/*.*"):
        (tmp_path / "examples" / path.name).write_text(MODEL.sub(str(llama), path.read_text()))
    tiny_t5.write_t5x_folder(tmp_path / "checkpoint_1000", tiny_t5.parameters())
    # A folder of that name comes before the hub's.
    (tmp_path / "google").mkdir()
    tiny_t5.write(tmp_path / "google" / "flan-t5-small")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def pages(examples_in):
    """Those that have any. All but the README's run with the slow tests."""
    found = filter(examples_in, RUN_HERE)
    return [pytest.param(p, marks=() if p == "README.md" else pytest.mark.slow) for p in found]


def commands(page):
    lines = "".join(snippets.blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("kerasft ")]


@pytest.mark.parametrize("page", pages(commands))
def test_a_pages_commands_run_in_order(page, folder, llama):
    for line in commands(page):
        assert main(shlex.split(MODEL.sub(str(llama), line), comments=True)[1:]) == 0, line


@pytest.mark.parametrize("page", pages(lambda page: snippets.blocks(page, "python")))
def test_a_pages_python_runs_in_order(page, folder, llama):
    code = MODEL.sub(str(llama), "\n".join(snippets.blocks(page, "python")))
    assert isinstance(snippets.run_python(code, folder)["model"], keras.Model)


def text_of(page):
    return (snippets.ROOT / page).read_text()


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--([a-z][a-z\d_-]*)", text))


def test_the_reference_has_every_flag_and_the_manual_has_no_other(capsys):
    reference, known = text_of("docs/commands.md"), set()
    for name in COMMANDS:
        assert main([name, "--help"]) == 0
        known |= flags_in(capsys.readouterr().out) | {"help"}
        assert f"kerasft {name}" in reference
    listed = {flag.removeprefix("no-") for flag in flags_in(reference)}
    assert {flag.removeprefix("no-") for flag in known} == listed
    for page in set(PAGES) - {"docs/measurements.md"}:
        assert flags_in(text_of(page)) <= known | {"xla_gpu_deterministic_ops"}, page


def test_every_link_leads_somewhere_and_the_readme_has_every_page():
    for page in (snippets.ROOT / page for page in PAGES):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [title.lower().replace(" ", "-") for title in titles], (page, anchor)
    assert not [page for page in PAGES if f"({page})" not in f"(README.md) {text_of('README.md')}"]


def test_troubleshooting_quotes_messages_that_kerasft_gives():
    trees = (ast.parse(path.read_text()) for path in snippets.ROOT.glob("kerasft/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    said = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    cells = re.findall(r"^\| (`[^|]+)\|", text_of("docs/troubleshooting.md"), re.M)
    quoted = [part for cell in cells for part in re.findall("`([^`]+)`", cell)]
    assert len(quoted) > 20
    assert not [part for part in quoted if part not in said]

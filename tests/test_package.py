import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kerasft
from tests import snippets

ROOT = Path(kerasft.__file__).parent
_PAGE = (snippets.ROOT / "docs" / "architecture.md").read_text()
TOP_TO_BOTTOM = re.findall(r"\w+", " ".join(re.findall(r"^\| (`[^|]+)", _PAGE, re.M)))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def python(code, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "KERAS_BACKEND"} | variables
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_imports_point_down_the_architecture_pages_table():
    paths = [path for path in ROOT.rglob("*.py") if path not in ROOT.glob("__*.py")]
    packages = [Path(path.relative_to(ROOT).parts[0]).stem for path in paths]
    assert set(packages) == set(TOP_TO_BOTTOM)
    for path, package in zip(paths, packages, strict=True):
        above = TOP_TO_BOTTOM[: TOP_TO_BOTTOM.index(package)]
        forbidden = [f"kerasft.{name}." for name in above] + ["torch.", "keras.src."]
        forbidden += ["jax.", "keras."] if package == "data" else []
        assert not [name for name in imports(path) if f"{name}.".startswith(tuple(forbidden))], path


def test_help_imports_nothing_heavy():
    code = "import sys, kerasft.cli as c; c.build_parser().format_help(); print(*sys.modules)"
    loaded = python(code).stdout.split()
    assert "kerasft.cli.sft" in loaded
    assert not {"jax", "keras", "numpy", "huggingface_hub", "rich"} & set(loaded)


def test_inspect_does_not_import_jax(llama, chats_file):
    words = ["inspect", "--model", str(llama), "--data", str(chats_file)]
    code = f"import sys, kerasft.cli as c; print(c.main({words}), 'jax' in sys.modules)"
    assert python(code).stdout.splitlines()[-1] == "0 False"


def test_inspecting_a_preset_imports_neither_jax_nor_keras(llama, chats_file, tmp_path):
    kerasft.CausalLM.from_preset(llama).save_to_preset(tmp_path / "preset")
    words = ["inspect", "--model", str(tmp_path / "preset"), "--data", str(chats_file)]
    heavy = "{'jax', 'keras'} & set(sys.modules)"
    code = f"import sys, kerasft.cli as c; print(c.main({words}), {heavy})"
    assert python(code).stdout.splitlines()[-1] == "0 set()"


def test_importing_selects_jax():
    assert python("import kerasft, keras; print(keras.backend.backend())").stdout == "jax\n"


@pytest.mark.parametrize("code", ["import keras, kerasft", "import kerasft; kerasft.CausalLM"])
def test_another_backend_gets_the_setting_to_change(code):
    assert "'numpy'. Set KERAS_BACKEND=jax" in python(code, KERAS_BACKEND="numpy").stderr

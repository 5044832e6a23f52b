"""The page's commands and programs run, with small models in place of the real ones."""

import json
import shlex

from tests import snippets
from tests.test_docs import KERAS_NLP_PAGE, MODEL, commands, folder  # noqa: F401


def test_its_commands_run_in_order(folder, named, cli):  # noqa: F811
    for line in commands(KERAS_NLP_PAGE):
        cli(*shlex.split(line)[1:])
    assert (folder / "gemma-tuned" / "model.weights.h5").exists()


def test_its_python_runs_in_order(folder, named, llama):  # noqa: F811
    code = MODEL.sub(str(llama), "\n".join(snippets.blocks(KERAS_NLP_PAGE, "python")))
    snippets.run_python(code, folder)
    lines = (folder / "runs" / "stock" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2]

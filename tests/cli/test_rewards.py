"""`grpo`, `distill`, `classify`, `reward` and `predict`."""

import json
import shutil
import signal

import pytest

from kerasft.formats import publishing
from kerasft.tasks.task import Task
from tests import processes, small_run, snippets, tiny

REWARDS = """
def short(completions, level, **columns):
    return [-len(text) * each for text, each in zip(completions, level)]

def broken(completions, **columns):
    return [float("nan")] * len(completions)
"""
SMALL = ["--max-steps=2", "--lora-r=2", "--eval-fraction=0.3", "--learning-rate=0.01"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(REWARDS)
    tiny.write_rows(
        tmp_path / "prompts.jsonl", [{"prompt": r["prompt"], "level": 1} for r in tiny.pairs(8)]
    )
    tiny.write_rows(tmp_path / "pairs.jsonl", tiny.preferences(8))
    tiny.write_rows(tmp_path / "tickets.jsonl", tiny.tickets(18))
    return tmp_path


def lines(said):
    return [*map(json.loads, said.out.splitlines())]


def assert_scored_as_in_training(cli, run, folder, *names, flag="--model={}"):
    (found,), last = (
        lines(cli("evaluate", flag.format(run), "--json")),
        small_run.learned(folder / run)[-1],
    )
    assert [found[name] for name in names] == pytest.approx(
        [last[f"val_{n}"] for n in names], abs=1e-5
    )


@pytest.mark.slow
def test_a_reward_model_is_trained_and_then_judges_grpo(cli, llama, folder):
    said = cli("reward", "--model", llama, "--data=pairs.jsonl", "--output-dir=judge", *SMALL)
    assert "Held-out loss: 0.6931 before" in said.out
    assert_scored_as_in_training(cli, "judge", folder, "accuracy", "margin")
    assert [
        [*line] for line in lines(cli("predict", "--model=judge", "--data=tickets.jsonl", "--json"))
    ] == [["score"]] * 18

    words = ["--model", llama, "--data=prompts.jsonl", "--reward", "mine.py:short", "judge", *SMALL]
    words += ["--num-generations=2", "--batch-size=2", "--max-completion-length=4", "--beta=0.1"]
    assert "Held-out reward: " in cli("grpo", *words, "--output-dir=run").out
    assert {"kl", "entropy", "rewards/short/mean", "rewards/reward_model/mean"} < small_run.learned(
        folder / "run"
    )[0].keys()
    assert "already finished" in cli("grpo", "--config=run/run.yaml").out
    assert "It first writes 4 completions" in cli("plan", "--config=run/run.yaml").out
    assert_scored_as_in_training(
        cli, "run", folder, "reward", "completions/mean_length", flag="--config={}/run.yaml"
    )
    (folder / "mine.yaml").write_text("output_dir: run\ndata: prompts.jsonl")
    for flag in "--model=run", "--config=mine.yaml":
        assert "would run" in cli("evaluate", flag, status=2).err
    shutil.move("run", "fetched")
    assert "reward" in cli("evaluate", "--config=fetched/run.yaml").out


@pytest.mark.slow
def test_grpo_survives_kills_and_uploads_no_prompt_and_no_path(cli, llama, folder):
    words = ["grpo", f"--model={llama}", "--data=prompts.jsonl", "--reward", "mine.py:short"]
    words += ["regex:SECRET", '--chat-template-kwargs={"note": "SECRET"}']
    words += ["--num-generations=2", "--batch-size=2", "--max-completion-length=4", "--beta=0.1"]
    words += ["--num-iterations=2", "--lora-r=2", "--learning-rate=0.01", "--max-steps=24"]
    words += ["--samples=0", "--save-steps=1"]
    program = snippets.ROOT / "tests/cli/killed_program.py"
    (result,) = processes.run_together([[program, "3", "0", folder / "killed", *words]], devices=1)
    assert json.loads(result.stdout)["statuses"] == [-signal.SIGKILL] * 3 + [0], result.stderr
    cli(*words, "--output-dir=unbroken")
    small_run.assert_same_run(folder / "killed", folder / "unbroken")

    record = folder / "unbroken/checkpoints/24/record/record.json"
    prompts = [row["prompt"] for row in tiny.pairs(8)]
    assert any(prompt in record.read_text() for prompt in prompts)
    publishing.strip_checkpoint(record.parent.parent)
    public = record.read_text() + (folder / "unbroken/model/README.md").read_text()
    assert not [text for text in (*prompts, "SECRET", '"held"', str(folder)) if text in public]


@pytest.mark.slow
def test_a_classifier_is_trained_and_labels_a_file(cli, llama, folder):
    words = ["--model", llama, "--data=tickets.jsonl", *SMALL, "--metric-for-best-model=macro_f1"]
    assert "Held-out macro_f1: " in cli("classify", *words, "--output-dir=run").out
    assert "Confusion matrix of the held-out" in (folder / "run" / "report.html").read_text()
    assert_scored_as_in_training(cli, "run", folder, "loss", "accuracy", "macro_f1")
    cli("export", "--model=run", "--output-dir=merged")
    found = lines(cli("predict", "--model=merged", "--data=tickets.jsonl", "--json"))
    assert [line["label"] for line in found] == cli(
        "predict", "--model=run", "--data=tickets.jsonl"
    ).out.split()
    assert [*found[0]["scores"]] == ["cat", "dog", "mat"]
    right = [
        line["label"] == row["label"] for line, row in zip(found, tiny.tickets(18), strict=True)
    ]
    (whole,) = lines(cli("evaluate", "--model=merged", "--data=tickets.jsonl", "--json"))
    assert whole["accuracy"] == pytest.approx(sum(right) / 18)
    assert "kerasft predict" in cli("generate", "--model=run", "Hi", status=2).err


@pytest.mark.slow
def test_a_student_learns_on_bare_prompts(cli, llama, gpt2, folder, caplog):
    words = [
        "--model",
        llama,
        "--teacher",
        gpt2,
        "--data=prompts.jsonl",
        "--max-completion-length=4",
    ]
    cli("distill", *words, *SMALL, "--metric=mine.py:short", "--output-dir=run", "--samples=0")
    assert "own replies in 100% of the steps" in caplog.text
    assert_scored_as_in_training(cli, "run", folder, "loss")
    tiny.write_rows(folder / "chats.jsonl", tiny.chats(2))
    assert "perplexity" in cli("evaluate", "--model=run", "--data=chats.jsonl").out


def test_a_plain_model_is_scored_on_prompts_and_on_pairs(cli, llama):
    words = ["--model", llama, "--data=prompts.jsonl", "--max-new-tokens=3", "--json"]
    replies = [line["reply"] for line in lines(cli("predict", *words))]
    found = lines(cli("evaluate", *words, "--metric", "mine.py:short"))
    assert found == [{"short": pytest.approx(-sum(map(len, replies)) / 8)}]
    (found,) = lines(cli("evaluate", "--model", llama, "--data=pairs.jsonl", "--json"))
    assert 0 < found["rewards/accuracies"] < 1


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (
            "grpo --data=prompts.jsonl --reward=mine.py:broken",
            "gave nan, for prompts.jsonl, line 1",
        ),
        ("grpo --data=prompts.jsonl --reward=mine.py:shrot", "Did you mean short"),
        ("grpo --data=prompts.jsonl --reward=mine.py", "mine.py:FUNCTION"),
        ("grpo --data=prompts.jsonl --reward=exact_match", "--columns answer=NAME"),
        ("grpo --data=prompts.jsonl --reward={llama}", "is not a reward model"),
        ("grpo --data=prompts.jsonl --reward=json --tools=mine.py:short", "docstring"),
        ("grpo --data=prompts.jsonl", "needs --reward"),
        ("distill --data=prompts.jsonl --teacher={llama} --on-policy-fraction=0.5", "no replies"),
        ("classify --data=tickets.jsonl --class-names cat dog", "line 3: the label 'mat'"),
        ("reward --data=tickets.jsonl", "chosen and rejected"),
        ("sft --data=prompts.jsonl --metric=json", "no effect without --eval-data"),
    ],
)
def test_a_mistake_is_named_before_any_weight_is_read(cli, llama, words, complaint, monkeypatch):
    monkeypatch.delattr(Task, "from_preset")
    assert (
        complaint
        in cli(
            *words.format(llama=llama).split(), "--model", llama, "--output-dir=run", status=2
        ).err
    )

"""lm-eval's tasks give the scores of its own transformers backend."""

import json
from pathlib import Path
from types import SimpleNamespace

import keras
import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import kerasft
from kerasft.cli import main
from kerasft.harness.backend import Backend
from kerasft.training import likelihoods
from tests import local_tasks, tiny, tiny_t5
from tests.parity import peers

# Shorter than some texts, and than some questions with their solved examples.
LENGTH = 96


@pytest.fixture(autouse=True)
def _without_forks(monkeypatch):
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return local_tasks.write(tmp_path_factory.mktemp("tasks"))


def theirs(folder):
    return HFLM(str(folder), device="cpu", dtype="float32", max_length=LENGTH, batch_size=4)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("llama", {"num_fewshot": 2}),
        ("llama", {"num_fewshot": 1, "apply_chat_template": True}),
        ("t5", {}),
    ],
)
def test_scores_equal_those_of_the_transformers_backend(
    model, options, tasks, tmp_path, monkeypatch
):
    # That backend ties a T5's output layer to its embedding, even if the file has both.
    folder = tiny_t5.write_even(tmp_path, False) if model == "t5" else tiny.write_llama(tmp_path)
    # And it lets a T5's reply run on by the length of its batch's longest prompt.
    files = [file for name, file in tasks.items() if (model, name) != ("t5", "writing")]
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", id)
    manager = TaskManager(include_defaults=False)
    expected = lm_eval.simple_evaluate(
        theirs(folder), tasks=files, task_manager=manager, bootstrap_iters=2, **options
    )["results"]
    keras.distribution.set_distribution(kerasft.distribute() if "num_fewshot" in options else None)
    model = (kerasft.Seq2SeqLM if model == "t5" else kerasft.CausalLM).from_preset(folder)
    found = kerasft.evaluate_tasks(model, files, max_length=LENGTH, **options)
    assert list(found) == list(expected)
    for task, metrics in found.items():
        own = {name: value for name, value in metrics.items() if "stderr" not in name}
        assert own == pytest.approx({n: expected[task][f"{n},none"] for n in own}, rel=1e-4)
        assert len(own) == 2
    assert found["choosing"]["acc_stderr"] == pytest.approx(expected["choosing"]["acc_stderr,none"])


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


@pytest.mark.parametrize("name", ["gpt2", "mistral", "lfm2"])
def test_each_request_gets_their_answer(name, tmp_path, monkeypatch):
    """A window and a convolution each rule sharing out."""
    folder, computed = peers.write(name, tmp_path / "in"), []
    (folder / "generation_config.json").write_text('{"repetition_penalty": 1.5, "eos_token_id": 1}')
    model, peer = kerasft.CausalLM.from_preset(folder), theirs(folder)
    numbered, ours = likelihoods._numbered, Backend(model, LENGTH, 4)

    def counting(batch, targets):
        computed.append(int(batch.padding_mask.sum()))
        return numbered(batch, targets)

    monkeypatch.setattr(likelihoods, "_numbered", counting)
    question = " ".join(tiny.WORDS * 4)
    asked = [(question, f" {word} ran") for word in tiny.WORDS] + [("", "a cat"), ("the ", "dog")]
    asked += [asked[0], *((question, f" {word}") for word in tiny.WORDS)]
    found, expected = (each.loglikelihood(requests(*asked)) for each in (ours, peer))
    assert [x for x, _ in found] == pytest.approx([x for x, _ in expected], abs=1e-4)
    assert [x for _, x in found] == [x for _, x in expected]
    assert (sum(computed) < 4 * len(ours.tok_encode(question))) == (name == "gpt2")
    asked = [(question * times, {"until": "a", "max_gen_toks": 9}) for times in (1, 3)]
    asked += [("the cat", {"max_gen_toks": 5})]
    assert ours.generate_until(requests(*asked)) == [
        peer.generate_until(requests(each))[0] for each in asked
    ]


def test_a_greedy_continuation_is_known_as_one(llama):
    model = kerasft.CausalLM.from_preset(llama)
    reply = model.generate([5, 6, 7], max_new_tokens=4, stop_token_ids=None)
    asked = [(None, [5, 6, 7], each) for each in (reply, reply[:1], [*reply[:3], reply[3] + 1])]
    found = Backend(model, None, 1)._loglikelihood_tokens(asked)
    assert [each.is_greedy for each in found] == [True, True, False]


def test_a_task_that_samples_does_and_one_that_cannot_run_says_why(llama, tasks):
    model = kerasft.CausalLM.from_preset(llama)
    asked = requests(*[("the cat", {"do_sample": True, "max_gen_toks": 6})] * 3)
    assert len(set(Backend(model, None, 4).generate_until(asked))) == 3
    for name, value in ("num_fewshot", 25), ("batch_size", -1):
        with pytest.raises(kerasft.InputError, match=name.replace("_", ".")):
            kerasft.evaluate_tasks(model, tasks["choosing"], **{name: value})


def test_a_runs_scores_are_kept_and_compared(llama, chats_file, tasks, tmp_path, capsys):
    def command(*words):
        capsys.readouterr()
        assert main([*map(str, words)]) == 0
        return capsys.readouterr().out

    run, words = tmp_path / "run", ["--model", llama, "--data", chats_file, "--samples=0"]
    command("sft", *words, "--max-steps=2", "--save-steps=1", "--lora-r=2", "--output-dir", run)
    asked = ["--tasks", tasks["reading"], "--json"]
    last = json.loads(command("evaluate", "--model", run, *asked))["reading"]["bits_per_byte"]
    early = command("evaluate", "--model", run / "checkpoints" / "1", *asked[:2], "--limit=5")
    assert early.split()[:2] == ["reading", "word_perplexity"]
    scores = json.loads(command("compare", run, "--json"))["scores"]
    assert scores["reading bits_per_byte"] == last
    assert f"{scores['reading bits_per_byte (limit=5, step 1)']:.4f}" == early.split()[-1]
    assert f"{last:.4f}" in command("compare", run, "--html", tmp_path / "page.html")
    assert "reading bits_per_byte" in (tmp_path / "page.html").read_text()


def test_mistakes_are_named_before_the_model_is_read(tasks, tmp_path, capsys):
    source = Path(tasks["writing"]).read_text()
    (unsafe := tmp_path / "unsafe.yaml").write_text(source + "unsafe_code: true\n")
    (lost := tmp_path / "lost.yaml").write_text(source.replace("rows.jsonl", "gone.jsonl"))
    mistakes = {
        "runs the code that the model writes": ["--tasks", unsafe],
        "could not load": ["--tasks", lost],
        "absent.yaml": ["--tasks", "absent.yaml"],
        "--data has no effect with --tasks": ["--tasks=a", "--data=b"],
        "--num-fewshot has no effect without --tasks": ["--num-fewshot=0"],
    }
    for cause, words in mistakes.items():
        assert main(["evaluate", "--model", str(tmp_path / "none"), *map(str, words)]) == 2
        assert cause in " ".join(capsys.readouterr().err.split())


@pytest.mark.exhaustive
def test_tasks_are_found_by_name(llama, tasks):
    """The index of lm-eval's own tasks takes seconds to make."""
    model, folder = kerasft.CausalLM.from_preset(llama), Path(tasks["reading"]).parent
    found = kerasft.evaluate_tasks(model, "reading", include_path=folder, limit=2)
    assert found == kerasft.evaluate_tasks(model, tasks["reading"], limit=2)
    with pytest.raises(kerasft.InputError, match="arc_easy"):
        kerasft.evaluate_tasks(model, "arc-easy")

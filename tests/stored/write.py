"""Writes a fixture for each format version that has none. One that exists is never written again.

Usage, from the repository's root: python -m tests.stored.write
"""

import contextlib
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import kerasft
from kerasft.cli import main
from kerasft.data.streaming import pipeline
from kerasft.formats import bases, checkpoints, peft, reference, scores
from kerasft.formats.keras_nlp import original
from kerasft.formats.preset import Preset
from kerasft.recipes import folder as run_folder
from kerasft.tasks import keras_files
from tests import tiny

HERE = Path(__file__).resolve().parent
# A run's fixture holds a checkpoint too, so it is numbered by the changes to both.
VERSIONS = {
    "run": run_folder.FORMAT_VERSION + checkpoints.FORMAT_VERSION - 1,
    # The first has a scale for each output, and the second for each 32 inputs.
    "int8": 2,
    "all_in_8bit": 1,
    "keras": keras_files.FORMAT_VERSION,
    "adapter": peft.QUANTIZATION_VERSION,
    "preset": original.FORMAT_VERSION,
    "checksums": bases.CHECKSUMS_VERSION,
    "reference": reference.FORMAT_VERSION,
    "classifier": 1,
    "stream": 1,
    "scores": scores.FORMAT_VERSION,
}
WORDS = ["sft", "--model=base", "--data=pairs.jsonl", "--lora-r=2", "--lora-target-modules=c_fc"]
WORDS += ["--max-steps=3", "--eval-fraction=0.3", "--learning-rate=0.01", "--samples=1"]
RUNS = {"run": WORDS, "int8": [*WORDS, "--load-in-8bit"]}
RUNS["all_in_8bit"] = [*(word for word in WORDS if "lora" not in word), "--train-in-8bit"]
_PAIRS = [{"prompt": "the cat", "chosen": " sat on a mat", "rejected": " ran"}]
_NARROW = {"model_type": "llama", "vocab_size": tiny.VOCABULARY, "hidden_size": 8}
_NARROW |= {"intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_NARROW |= {"max_position_embeddings": 96, "initializer_range": 0.3, "eos_token_id": 1}


def write_inputs(folder):
    tiny.write_gpt2(folder / "base")
    tiny.write_rows(folder / "pairs.jsonl", tiny.pairs(6))


def data_for(model):
    return kerasft.load_dataset(tiny.pairs(3), model.tokenizer, batch_size=1, packing=False)


def loss_of(model):
    return model.evaluate(data_for(model), verbose=0, return_dict=True)["loss"]


def preference_loss_of(model):
    model.compile(None, kerasft.losses.DPO())
    data = kerasft.load_dataset(_PAIRS, model.tokenizer)
    return model.evaluate(data, verbose=0, return_dict=True)["loss"]


def _narrow_model():
    (folder := Path("narrow")).mkdir()
    (folder / "config.json").write_text(json.dumps(_NARROW))
    tiny.write_tokenizer(folder)
    return kerasft.CausalLM.from_preset(folder, load_weights=False)


def _run(target):
    words = RUNS[target.name.partition("-")[0]]
    main([*words, "--output-dir=run", "--time-limit=0.001s"])
    main([*words, "--output-dir=whole"])
    # The fixture names no real folder.
    settings, record = Path("run/run.yaml"), Path("run/checkpoints/1/record/record.json")
    settings.write_text(settings.read_text().replace(str(Path.cwd()), "FOLDER"))
    content = json.loads(record.read_text().replace(f"{Path.cwd()}/", ""))
    del content["digest"]
    record.write_text(json.dumps(checkpoints.sealed(content)))
    for mark in Path("run").rglob(checkpoints.COMMIT_MARK):
        mark.write_text("")
    shutil.copytree("run", target, ignore=shutil.ignore_patterns("*.lock", "*.html"))
    last = json.loads(Path("whole/metrics.jsonl").read_text().splitlines()[-1])
    return {"val_loss": last["val_loss"]}


def _keras(target):
    model = _narrow_model()
    model.quantize("int8")
    model.enable_lora(2, target_modules=["v_proj"])
    model.compile(kerasft.optimizers.AdamW(kerasft.optimizers.Schedule("linear", 0.05, 6)))
    model.fit(data_for(model), verbose=0)
    target.mkdir()
    model.save(target / "model.keras")
    saved = loss_of(model)
    model.fit(data_for(model), verbose=0)
    return {"loss": saved, "after_an_epoch": loss_of(model)}


def _adapter(target):
    model = kerasft.CausalLM.from_preset("base", quantize="nf4")
    model.enable_lora(2, target_modules=["c_fc"])
    tiny.stir_adapter(model).export_to_peft(target)
    tiny.edit_json(target / "adapter_config.json", base_model_name_or_path="base")
    return {"loss": loss_of(model)}


def _checksums(target):
    model = kerasft.CausalLM.from_preset("base")
    model.add_tokens([f"<|{number}|>" for number in range(9)])
    model.enable_lora(2, target_modules=["c_fc"])
    tiny.stir_adapter(model).export_to_peft(target)
    tiny.edit_json(target / "adapter_config.json", base_model_name_or_path="base")
    return {"loss": loss_of(model)}


def _preset(target):
    (model := _narrow_model()).save_to_preset(target)
    return {"loss": loss_of(model)}


def _reference(target):
    model = kerasft.CausalLM.from_preset("base")
    model.enable_lora(2, target_modules=["c_fc"])
    tiny.stir_adapter(model).compile(kerasft.optimizers.AdamW(0.05), kerasft.losses.DPO())
    data = kerasft.load_dataset(_PAIRS, model.tokenizer)
    model.fit(data, verbose=0)
    model.export_to_peft(target)
    tiny.edit_json(target / "adapter_config.json", base_model_name_or_path="base")
    return {"loss": model.evaluate(data, verbose=0, return_dict=True)["loss"]}


def _classifier(target):
    model = kerasft.TextClassifier.from_preset("base", class_names=["cat", "mat"])
    model.enable_lora(2, target_modules=["c_fc"])
    model.compile(kerasft.optimizers.AdamW(0.05))
    model.fit(["the cat", "a mat"], ["cat", "mat"], epochs=2, verbose=0)
    model.export_to_peft(target)
    tiny.edit_json(target / "adapter_config.json", base_model_name_or_path="base")
    return {"logits": model.predict(["the cat"])[0].tolist()}


def stream_steps():
    """Those of a mixture, so that its state has Grain's part too."""
    tiny.write_rows(Path("more.jsonl"), tiny.pairs(400, seed=1))
    options = {"weights": [1, 3], "batch_size": 1, "max_length": 48, "streaming": True}
    stream = kerasft.load_dataset(
        ["pairs.jsonl", "more.jsonl"], Preset("base").tokenizer, **options
    )
    return stream.fingerprint, pipeline.steps(
        stream.pools, stream.weights, stream.packer, (0, 1), 1, 200
    )


def tokens_in(step):
    return [example.ids.tolist() for row in step for example in row.examples]


def _stream(target):
    fingerprint, steps = stream_steps()
    list(itertools.islice(steps, 100))
    target.mkdir()
    (target / "state.json").write_text(json.dumps(steps.get_state()))
    return {"fingerprint": fingerprint, "next": tokens_in(next(steps))}


def _scores(target):
    target.mkdir()
    (target / "metrics.jsonl").write_text('{"step": 4}\n')
    scores.add(
        target, scores.Evaluation(4, {"limit": 9}, [scores.Score("sums", "acc", 0.5, 0.1, 2)])
    )
    return {"sums acc (2-shot, limit=9)": 0.5}


if __name__ == "__main__":
    for kind, write in {
        **dict.fromkeys(RUNS, _run),
        "keras": _keras,
        "adapter": _adapter,
        "preset": _preset,
        "checksums": _checksums,
        "reference": _reference,
        "classifier": _classifier,
        "stream": _stream,
        "scores": _scores,
    }.items():
        if not (target := HERE / f"{kind}-{VERSIONS[kind]}").exists():
            with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
                write_inputs(Path(name))
                expected = write(target)
            (target / "expected.json").write_text(json.dumps(expected))

"""Steps with pictures as XLA compiles them for a GPU, at real models' sizes."""

import json

import pytest

from kerasft.cli import main
from tests import shapes, tiny, tiny_vision
from tests.compiled import hlo

_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
_SIGLIP |= {"num_attention_heads": 16, "image_size": 896, "patch_size": 14}
_QWEN = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560}
_QWEN |= {"deepstack_visual_indexes": [5, 11, 17]}
# Each one's text model, its tower, and its processor's settings.
MODELS = {
    "gemma3": ("Gemma-3-4B", _SIGLIP, {"size": {"height": 896, "width": 896}}),
    "gemma4": ("Gemma-4-E2B", {"use_clipped_linears": True}, {}),
    "qwen3_vl": ("Qwen3-4B", _QWEN, {"patch_size": 16}),
}
_LONG = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        pytest.param("gemma3", "all-linear", marks=_LONG),
        pytest.param("gemma3", "all-linear,vision_tower", marks=_LONG),
        pytest.param("gemma4", "all-linear", marks=_LONG),
        ("qwen3_vl", "all-linear"),
        pytest.param("qwen3_vl", "all-linear,visual", marks=_LONG),
    ],
)
def test_a_step_with_pictures_is_as_planned(name, targets, tmp_path, capsys):
    folder, (text, tower, settings) = tiny_vision.write_text_files(name, tmp_path), MODELS[name]
    config = {"model_type": name, "text_config": shapes.CONFIGS[text], "vision_config": tower}
    (folder / "config.json").write_text(json.dumps(config))
    kind = {"image_processor_type": tiny_vision.PICTURES[name]["image_processor_type"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(kind | settings))
    (folder / "processor_config.json").unlink()
    tiny_vision.picture(0, 640, 480).save(folder / "a.png")
    tiny.write_rows(data := folder / "rows.jsonl", [r | {"image": "a.png"} for r in tiny.pairs(64)])
    flags = f"--lora-r=16 --lora-target-modules={targets} --batch-size=4 --max-length=2048"
    flags += f" --model={folder} --data={data} --hardware=h100 --json --dump-hlo={folder}/step.txt"
    assert main(["plan", *flags.split()]) == 0
    found = json.loads(capsys.readouterr().out)
    planned, compiled = found["bytes_per_device"], found["compiled_bytes_per_device"]
    print(f"\n{name}, {targets}: {compiled / 2**30:.2f} GiB, plan {planned / compiled - 1:+.1%}")
    assert -0.03 <= planned / compiled - 1 <= 0.15
    run = hlo.instructions((folder / "step.txt").read_text())
    assert all(each.trip_count for each in run if each.kind == "while")
    assert not [each for each in run if each.kind == "conditional"]

"""Vision-language models against transformers' processors and models, and against PEFT."""

import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
import trl

import kerasft
from kerasft.data.pictures.files import ProcessorFiles
from tests import tiny, tiny_vision
from tests.parity import peers
from tests.tiny_vision import asking, picture

# Each one's processors in transformers, and its template in TRL.
PEERS = {
    "gemma3": ("Gemma3", "Gemma3", "gemma3"),
    "gemma4": ("Gemma4", "Gemma4", "gemma4"),
    "qwen3_vl": ("Qwen3VL", "Qwen2VL", "qwen3_vl"),
    "qwen3_5": ("Qwen3VL", "Qwen2VL", "qwen3_5_nothink"),
    "idefics3": ("Idefics3", "Idefics3", "smolvlm"),
}
# LoRA's targets in the tower, and the layers that train whole.
TUNED = {
    "gemma3": (["vision_tower.q_proj", "vision_tower.fc2"], ["multi_modal_projector"]),
    "gemma4": (["vision_tower", "embed_vision"], ["vision_tower.q_norm"]),
    "qwen3_vl": (["visual.blocks.1", "visual.deepstack_merger_list"], ["visual.merger"]),
    "qwen3_5": (["visual.qkv"], ["visual.pos_embed"]),
    "idefics3": (["vision_model.mlp", "connector"], ["vision_model.patch_embedding"]),
}
IMAGES = [picture(1, 37, 21), picture(2, 14, 45)]
CHAT = [
    asking(IMAGES[0], "the red cat sat"),
    {"role": "assistant", "content": [{"type": "text", "text": "on a mat"}]},
    asking("and two ", IMAGES[1], " birds"),
    {"role": "assistant", "content": [{"type": "text", "text": "saw the dog"}]},
]


@pytest.fixture(scope="module", params=PEERS)
def folder(request, tmp_path_factory):
    name = request.param
    template = (Path(trl.__file__).parent / f"chat_templates/{PEERS[name][2]}.jinja").read_text()
    tokens = sorted({*re.findall(r"<\|[\w\"]+\|?>|<\w+\|>|<(?:start|end)_of_\w+>", template)})
    folder = tmp_path_factory.mktemp("vision") / name
    tiny_vision.write_text_files(name, folder, template, tokens)
    spelled = (folder / "config.json").read_text()
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for key, buffer in model.named_buffers():
        if key.endswith(("put_min", "put_max", "std_bias", "std_scale")):
            buffer.fill_(-1.2 if key.endswith("min") else 1.1)
    peers.stirred(model).save_pretrained(folder)
    (folder / "config.json").write_text(spelled)
    return folder


def image_processor(name, settings):
    kind = getattr(transformers, f"{PEERS[name][1]}ImageProcessorPil")
    return kind.from_dict(dict(settings))


def processed(folder, name, chat, prompting=False):
    """Without torchvision there is no processor for videos, which these would insist on."""
    start, token, end = tiny_vision.TOKENS[name][:3]
    named = {"boi_token": start, "image_token": token, "eoi_token": end, "audio_token": "<|audio|>"}
    named |= {"boa_token": "<s>", "eoa_token": "<s>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    parts = {"image_processor": image_processor(name, settings), "tokenizer": tokenizer}
    parts |= json.loads((folder / "processor_config.json").read_text())
    parts |= {"video_processor": None} if name.startswith(("qwen", "gemma4")) else {}
    parts |= {"feature_extractor": None} if name == "gemma4" else {}
    kind = getattr(transformers, f"{PEERS[name][0]}Processor")
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        processor = kind(**parts, chat_template=tokenizer.chat_template)
    text = processor.apply_chat_template(chat, add_generation_prompt=prompting)
    images = [part["image"] for turn in chat for part in turn["content"] if "image" in part]
    found = processor(images=[images], text=[text], add_special_tokens=False, return_tensors="pt")
    return {key: value for key, value in found.items() if key != "num_soft_tokens_per_image"}


def load(source):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model.eval()


def logits(model, inputs):
    with torch.no_grad():
        return model.eval()(**inputs).logits[0].numpy()


def ours(model, chat=CHAT):
    """The ids and the logits of the example that ends in the last reply."""
    *before, last = chat
    rows = [{"prompt": before, "completion": [last]}]
    batch = kerasft.load_dataset(rows, model.tokenizer, batch_size=1).batch(0)
    own = batch.padding_mask[0]
    return batch.token_ids[0, own], np.asarray(model(batch))[0, own]


def test_ids_logits_and_replies_are_transformers(folder):
    model, peer = kerasft.CausalLM.from_preset(folder), load(folder)
    inputs, (ids, found) = processed(folder, folder.name, CHAT), ours(model)
    np.testing.assert_array_equal(ids, inputs["input_ids"][0])
    peers.assert_close(found, logits(peer, inputs), 1e-4)

    prompts, replies = [CHAT[:3], CHAT[2:3]], []
    for prompt in prompts:
        inputs = processed(folder, folder.name, prompt, prompting=True)
        written = peer.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=383)
        replies.append(model.tokenizer.decode(written[0, inputs["input_ids"].shape[1] :]))
    assert model.generate(prompts, max_new_tokens=6, stop_token_ids=None) == replies


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in PEERS if name != "qwen3_5"),
        ("gemma4", {"max_soft_tokens": 140, "do_normalize": True, "image_std": [2, 3, 4]}),
        ("qwen3_vl", {"min_pixels": 900, "max_pixels": 5000, "rescale_factor": 0.01}),
        ("idefics3", {"do_image_splitting": False, "do_normalize": False}),
        ("idefics3", {"do_resize": False}),
    ],
)
def test_pixel_values_are_transformers_for_any_size(name, changes):
    settings = tiny_vision.PICTURES[name] | changes
    files = ProcessorFiles({"preprocessor_config.json": json.dumps(settings)})
    processor, peer = files.kind(files.settings, {}), image_processor(name, settings)
    sizes = [(1, 150), (190, 2), (16, 16), *np.random.default_rng(0).integers(4, 90, (30, 2))]
    for seed, (width, height) in enumerate(sizes):
        image, side = picture(seed, width, height), processor.cell
        found = peer([[image]] if name != "qwen3_vl" else [image], return_tensors="np")
        grids = processor.layout(height, width).grids
        views = [
            processor.cells(view).reshape(*grid, 3, side, side).transpose(2, 0, 3, 1, 4)
            for view, grid in zip(processor.images(image), grids, strict=True)
        ]
        views = np.stack([view.reshape(3, view.shape[1] * side, -1) for view in views])
        np.testing.assert_array_equal(views, as_images(name, found))


def as_images(name, found):
    """`[views, 3, height, width]`, from the patches of the families that make them."""
    pixels = found["pixel_values"]
    if name == "qwen3_vl":
        _, rows, columns = found["image_grid_thw"][0]
        pixels = pixels.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 4, 4)[..., 0, :, :]
        return pixels.transpose(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, rows * 4, -1)
    if name == "gemma4":
        columns, rows = found["image_position_ids"][0].max(0) + 1
        pixels = pixels[0, : rows * columns].reshape(rows, columns, 2, 2, 3)
        return pixels.transpose(4, 0, 2, 1, 3).reshape(1, 3, rows * 2, -1)
    return pixels.reshape(-1, *pixels.shape[-3:])


def test_exports_with_a_tuned_tower_open_in_transformers_and_peft(folder, tmp_path):
    model, (targets, saved) = kerasft.CausalLM.from_preset(folder), TUNED[folder.name]
    model.enable_lora(2, target_modules=["q_proj", *targets], modules_to_save=saved)
    for weight in tiny.stir_adapter(model).backbone.tower_weights():
        weight.assign(weight.numpy() * (1 + 0.2 * weight.trainable))
    inputs, expected = processed(folder, folder.name, CHAT), ours(model)[1]
    assert np.abs(expected - logits(load(folder), inputs)).max() > 0.01
    model.export_to_transformers(merged := tmp_path / "merged")
    model.export_to_peft(adapter := tmp_path / "adapter")
    peers.assert_close(logits(load(merged), processed(merged, folder.name, CHAT)), expected, 1e-4)
    peer = peft.PeftModel.from_pretrained(load(folder), adapter)
    peers.assert_close(logits(peer, inputs), expected, 1e-4)

    # PEFT's own folder comes back, and its tower's part is applied.
    peer.save_pretrained(tmp_path / "theirs")
    peers.assert_close(ours(kerasft.CausalLM.from_preset(tmp_path / "theirs"))[1], expected, 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["SmolVLM-256M-Instruct", "SmolVLM2-256M-Video-Instruct"])
def test_a_real_models_ids_and_logits_are_transformers(name):
    source, size = f"HuggingFaceTB/{name}", {"longest_edge": 1024}
    model = kerasft.CausalLM.from_preset(source)
    model.tokenizer.configure_pictures(size=size)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    pictures = transformers.Idefics3ImageProcessorPil.from_pretrained(source, size=size)
    processor = transformers.Idefics3Processor(pictures, tokenizer, 64, tokenizer.chat_template)
    chat = [asking(image := picture(3, 300, 140), "What is this?"), CHAT[1]]
    inputs = processor([[image]], [processor.apply_chat_template(chat)], return_tensors="pt")
    ids, found = ours(model, chat)
    np.testing.assert_array_equal(ids, inputs["input_ids"][0])
    expected = logits(load(source), inputs)
    peers.assert_close(found, expected, 1e-3)

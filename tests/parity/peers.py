"""Small random transformers models."""

import json

import numpy as np
import torch
import transformers

from tests import tiny
from tests.family_configs import CONFIGS


def stirred(model):
    with torch.no_grad():
        stored = model.state_dict().keys()
        buffers = [buffer for name, buffer in model.named_buffers() if name in stored]
        for parameter in (*model.parameters(), *buffers):
            parameter += torch.randn_like(parameter) * 0.12
    return model


def write(name, folder, **changes):
    """Saves a model in several files, under the config exactly as it is spelled above."""
    folder.mkdir()
    spelled = json.dumps(CONFIGS[name] | changes)
    (folder / "config.json").write_text(spelled)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = stirred(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, max_shard_size="100KB")
    (folder / "config.json").write_text(spelled)
    tiny.write_tokenizer(folder)
    return folder


def load(source):
    """The other attention functions leave out Gemma 2's cap."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


def logits(model, ids):
    with torch.no_grad():
        return model.eval()(torch.tensor(ids)).logits.numpy()


def greedy(model, prompt, count, **options):
    output = model.generate(
        torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options
    )
    return output[0, len(prompt) :].tolist()


def assert_close(found, expected, tolerance):
    print(f"largest difference: {np.abs(np.subtract(found, expected)).max():.1e}")
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=tolerance, rtol=0)

"""A tuned SmolLM2 in llama.cpp, and the Modelfile that Ollama takes it by."""

import math
import re

import jax
import keras
import numpy as np
import pytest

import kerasft
from kerasft.formats.gguf import description, modelfile
from kerasft.formats.preset import Preset
from tests import snippets, tiny
from tests.parity import llama_cpp

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, CHUNKS = 128, 16


def asked(word):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Say {word}."}]


def perplexity(model, text):
    """As llama.cpp measures it: on the second half of each chunk."""
    ids = np.reshape(model.tokenizer.encode(text)[: CONTEXT * CHUNKS], (CHUNKS, CONTEXT))
    targets = np.where(np.arange(CONTEXT) >= CONTEXT // 2, np.roll(ids, -1, 1), -100)
    targets[:, -1] = -100
    return math.exp(model.evaluate(ids, targets, verbose=0, return_dict=True)["loss"])


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    keras.distribution.set_distribution(kerasft.distribute(devices=jax.devices()[:1]))
    model = kerasft.CausalLM.from_preset(SMOL)
    model.enable_lora(8)
    replies = ({"role": "assistant", "content": f"<<{word}>> Done."} for word in tiny.WORDS)
    rows = [{"messages": [*asked(w), reply]} for w, reply in zip(tiny.WORDS, replies, strict=True)]
    data = kerasft.load_dataset(rows, model.tokenizer, batch_size=1, max_length=64)
    model.compile(kerasft.optimizers.AdamW(1e-3), share_prefixes=False)
    model.fit(data, steps_per_epoch=12, verbose=0)
    model.export_to_gguf(file := tmp_path_factory.mktemp("tuned") / "tuned.gguf", "q8_0")
    return model, file


@pytest.mark.exhaustive
def test_in_q8_0_it_keeps_its_perplexity(tuned):
    model, file = tuned
    text, sizes = snippets.ROOT / "LICENSE", ["--ctx-size", CONTEXT, "--chunks", CHUNKS]
    said = llama_cpp.run("perplexity", "--model", file, "--file", text, "--threads", 1, *sizes)
    found = float(re.search(r"Final estimate: PPL = ([\d.]+)", "".join(said))[1])
    expected = perplexity(model, text.read_text())
    print(f"perplexity: {found:.4f} in llama.cpp, and {expected:.4f} here")
    assert found == pytest.approx(expected, rel=0.01)


def test_the_server_answers_as_it_was_tuned_to_and_stops(tuned):
    model, file = tuned
    with llama_cpp.server(file, "--ctx-size", 256) as post:
        reply = post("v1/chat/completions", messages=asked("apple"), temperature=0, max_tokens=40)
    (choice,) = reply["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("<<apple>> Done.", "stop")
    (prompt,) = kerasft.load_prompts([{"prompt": asked("apple")}], model.tokenizer).examples
    assert reply["usage"]["prompt_tokens"] == len(prompt)


def modelfile_of(folder, template):
    tiny.write_tokenizer(tiny.write_llama(folder), template)
    preset = Preset(folder)
    vocabulary = description.describe(preset.family, preset.spec, preset.tokenizer, []).vocabulary
    return modelfile.text("a.gguf", preset.tokenizer, vocabulary, {"temperature": 0.6})


def test_the_modelfile_has_the_templates_text_as_go_strings(tmp_path):
    """Ollama adds the start token itself."""
    found = modelfile_of(tmp_path, tiny.CHATML.replace("{{ m.role }}", '{{ m.role }}"""}}'))
    head, strings = (
        r"<|start|>{}\U00000022\U00000022\U00000022}}}}\n",
        re.findall(r'{{- "(.*)" }}', found),
    )
    system, user, reply = (head.format(role) for role in ("system", "user", "assistant"))
    end = r"<|end|>\n"
    assert strings == [
        system,
        end + user,
        user,
        rf"{end}<|start|>assistant\n",
        end + reply,
        end + user,
    ]
    assert found.count('"""') == 2
    stops = 'PARAMETER stop "</s>"\nPARAMETER stop "<|end|>"\n'
    assert found.endswith(f"{stops}PARAMETER temperature 0.6\nPARAMETER repeat_penalty 1\n")


def test_a_template_that_go_would_not_follow_is_left_out(tmp_path, caplog):
    assert "TEMPLATE" not in modelfile_of(tmp_path, tiny.CHATML.replace("m.role", "loop.index"))
    assert "does not write every turn alike" in caplog.text
    assert "TEMPLATE {{ .Prompt }}\n" in modelfile_of(tmp_path, None)

"""Small generated models and data. The files are written without kerasft."""

import itertools
import json
import random

import numpy as np
import safetensors.numpy
import tokenizers

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "red", "mat", "and", "saw", "two", "birds"]
CHATML = (
    "{{ bos_token }}{% for m in messages %}"
    "<|start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)
VOCABULARY = 301  # Odd, so that no mesh divides it.


def write_tokenizer(folder, template=CHATML):
    """Byte-level BPE that adds a start token, and whose padding token is its end token."""
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(_tokenizer_definition()))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    config |= {"chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _tokenizer_definition():
    special = ["<s>", "</s>", "<|start|>", "<|end|>"]
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = special + [chr(code) for code in [*printable, *range(256, 256 + 68)]]
    merges = []
    for word in (f"Ġ{word}" for word in WORDS):
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens.append(word[:end])
                merges.append([word[: end - 1], word[end - 1]])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": token, "special": True, **flags} for i, token in enumerate(special)
        ],
        "pre_tokenizer": bytewise,
        "decoder": bytewise,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, {"Sequence": text}],
            "pair": [start, {"Sequence": text}, {"Sequence": text | {"id": "B"}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": merges},
    }


def write_llama(folder, **changes):
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": 48,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 1,
    } | changes
    shapes = {"model.embed_tokens": (VOCABULARY, 48), "model.norm": (48,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (VOCABULARY, 48)
    block = {"input_layernorm": (48,), "post_attention_layernorm": (48,)}
    keys, inner = 8 * config["num_key_value_heads"], config["intermediate_size"]
    block |= {f"self_attn.{n}_proj": (48 if n in "qo" else keys, 48) for n in "qkvo"}
    mlp = (inner, 48), (inner, 48), (48, inner)
    if experts := config.get("num_local_experts"):
        block["block_sparse_moe.gate"] = (experts, 48)
        for expert, (n, shape) in itertools.product(range(experts), zip("132", mlp, strict=True)):
            block[f"block_sparse_moe.experts.{expert}.w{n}"] = shape
    else:
        block |= zip(("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"), mlp, strict=True)
    shapes |= {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in block.items()}
    return _write(folder, config, {f"{name}.weight": s for name, s in shapes.items()}, CHATML)


def write_mixtral(folder, experts=4, **changes):
    return write_llama(folder, model_type="mixtral", num_local_experts=experts, **changes)


def write_gpt2(folder, **changes):
    config = {"model_type": "gpt2", "vocab_size": VOCABULARY, "n_embd": 48, "n_layer": 2}
    config |= {"n_head": 3, "n_inner": 64, "n_positions": 256, "bos_token_id": 0, "eos_token_id": 1}
    config |= {"embd_pdrop": 0.0, "resid_pdrop": 0.0, "attn_pdrop": 0.0} | changes
    block = {"ln_1": (48,), "ln_2": (48,), "attn.c_attn": (48, 144), "attn.c_proj": (48, 48)}
    block |= {"mlp.c_fc": (48, 64), "mlp.c_proj": (64, 48)}
    biased = {f"h.{i}.{name}": shape for i in (0, 1) for name, shape in block.items()}
    biased["ln_f"] = (48,)
    shapes = {"wte.weight": (VOCABULARY, 48), "wpe.weight": (256, 48)}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return _write(folder, config, {f"transformer.{k}": v for k, v in shapes.items()}, None)


def _write(folder, config, shapes, template):
    folder.mkdir(exist_ok=True)
    draw, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        is_scale = len(shape) == 1 and name.endswith("weight")
        tensors[name] = (draw.normal(0, 0.12, shape) + is_scale).astype(np.float32)
    write_tensors(folder, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, template)
    return folder


def read_tensors(folder, name="model.safetensors"):
    return safetensors.numpy.load_file(folder / name)


def write_tensors(folder, tensors, name="model.safetensors"):
    safetensors.numpy.save_file(tensors, folder / name, metadata={"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def sentence(draw, longest=12):
    return " ".join(draw.choices(WORDS, k=draw.randint(1, longest)))


def pairs(count, seed=0):
    draw = random.Random(seed)
    return [{"prompt": sentence(draw), "completion": sentence(draw, 20)} for _ in range(count)]


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]}


def chats(count, seed=0):
    draw = random.Random(seed)
    return [chat(*(sentence(draw, 6) for _ in range(draw.choice([2, 4])))) for _ in range(count)]


def preferences(count, seed=0):
    draw = random.Random(seed)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [
        {name: [{"role": role, "content": sentence(draw, 8)}] for name, role in roles.items()}
        for _ in range(count)
    ]


def labelled(count, seed=0):
    return [
        {"prompt": row["prompt"], "completion": row["chosen"], "label": index % 3 > 0}
        for index, row in enumerate(preferences(count, seed))
    ]


def trained_text(example, tokenizer):
    runs = itertools.groupby(zip(example.trained, example.ids, strict=True), lambda pair: pair[0])
    return [tokenizer.decode(i for _, i in run) for trained, run in runs if trained]


SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
WEATHER = {"name": "weather", "description": "Looks outside.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": WEATHER}]


def call(city, number=1, as_string=True):
    arguments = json.dumps({"city": city}, ensure_ascii=False) if as_string else {"city": city}
    function = {"name": "weather", "arguments": arguments}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def tool_chat(as_string=True):
    result = {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": "drizzle"}
    messages = [
        {"role": "user", "content": "Do I need a coat?"},
        {"role": "assistant", "tool_calls": [call("Tromsø", 1, as_string)]},
        result,
        {"role": "assistant", "content": "Take one."},
    ]
    return {"messages": messages, "tools": TOOLS}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def token_ids(rows=2, length=24):
    return np.random.default_rng(1).integers(0, 290, (rows, length))


def stir_adapter(model):
    """A fresh adapter adds nothing, and so would pass any test."""
    draw = np.random.default_rng(2)
    for weight in sorted(model.weights, key=lambda weight: weight.path):
        if weight.name == "lora_b":
            weight.assign(draw.normal(0, 0.1, weight.shape))
    return model


def snapshot(variables):
    return {variable.path: np.array(variable.numpy()) for variable in variables}


def prompts(count, seed=0):
    return [{"prompt": row["prompt"], "answer": row["completion"]} for row in pairs(count, seed)]


def tickets(count, seed=0):
    """Each text's class is its first word."""
    draw = random.Random(seed)
    labels = [("cat", "dog", "mat")[number % 3] for number in range(count)]
    return [{"text": f"{label} {sentence(draw)}", "label": label} for label in labels]


def stir_head(model):
    (weight,) = model.head.weights
    weight.assign(np.random.default_rng(3).normal(0, 0.2, weight.shape))
    return model

"""From a GGUF file, llama.cpp cuts awkward text into our tokens."""

import io
import json
import random

import pytest
import sentencepiece
import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

import kerasft
from kerasft.formats.gguf import description, writing
from kerasft.formats.preset import Preset
from tests import tiny
from tests.parity import llama_cpp

_PARTS = [*tiny.WORDS, "It", "HTTPServer", "'s", "'LL", "2026", "3.14159", " ", " ", "   ", "\n"]
_PARTS += ["\n\n", "\r\n", "\t", "?!", "...", "/", "$", "_", "café", "Привет", "नमस्ते", "我们", "🙂"]
DRAW = random.Random(0)
CORPUS = ["".join(DRAW.choices(_PARTS, k=40)) for _ in range(200)]
AWKWARD = "".join(CORPUS[:12]) + " ŉ 𓀀 👩‍👩‍👧 x"

# As the makers' tokenizer.json files have them.
_ENDS, _REST = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UP, _LOW = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_SIGNS = r" ?[^\s\p{L}\p{N}]+"


def _splitting(*patterns):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return [*steps, pre_tokenizers.ByteLevel(False, use_regex=False)]


_LLAMA3 = _splitting(rf"{_ENDS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_REST}")
STEPS = {
    "gpt-2": [pre_tokenizers.ByteLevel(False)],
    "smollm": [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)],
    "falcon": [
        pre_tokenizers.Punctuation("contiguous"),
        pre_tokenizers.ByteLevel(False),
        pre_tokenizers.Digits(False),
        pre_tokenizers.Split(Regex("[0-9][0-9][0-9]"), "isolated"),
    ],
    "llama-bpe": _LLAMA3,
    "dbrx": _LLAMA3,
    "qwen2": _splitting(rf"{_ENDS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_REST}"),
    "qwen35": _splitting(
        rf"{_ENDS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_REST}"
    ),
    "tekken": _splitting(
        rf"{_LEAD}{_UP}*{_LOW}+|{_LEAD}{_UP}+{_LOW}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_REST}"
    ),
    "gpt-4o": _splitting(
        rf"{_LEAD}{_UP}*{_LOW}+{_ENDS}?|{_LEAD}{_UP}+{_LOW}*{_ENDS}?|\p{{N}}{{1,3}}|"
        rf"{_SIGNS}[\r\n/]*|{_REST}"
    ),
    "deepseek-v3": _splitting(
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ\u30a0-ヿ]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
        rf" ?[\p{{P}}\p{{S}}]+[\r\n]*|{_REST}",
    ),
}


def described(preset):
    tokenizer = preset.tokenizer
    spec = preset.family.spec(preset.config | {"vocab_size": tokenizer.vocabulary_size + 3})
    return description.describe(preset.family, spec, tokenizer, [])


def their_ids(model, folder, text):
    writing.File(model, [], "f16").write(file := folder / "vocabulary.gguf", [])
    (folder / "text").write_bytes(text.encode())
    words = ["--model", file, "--file", folder / "text", "--ids", "--no-escape", "--log-disable"]
    return json.loads(llama_cpp.run("tokenize", *words)[0])


def trained(folder, steps, normalizer=None, **options):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(**options))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder, backend.normalizer = tokenizers.decoders.ByteLevel(), normalizer
    special, alphabet = ["<s>", "</s>", "<|start|>", "<|end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    backend.save(str(tiny.write_llama(folder) / "tokenizer.json"))
    return Preset(folder)


@pytest.mark.parametrize("name", STEPS)
def test_each_way_of_cutting_words(name, tmp_path):
    preset = trained(tmp_path, STEPS[name], ignore_merges=name in ("llama-bpe", "tekken"))
    preset.tokenizer.add_tokens(["<new>"])
    model, text = described(preset), f"<|start|>{AWKWARD}<new> the</s>"
    if name in ("tekken", "gpt-4o"):  # llama.cpp's own patterns for these leave out the marks.
        text = text.replace("नमस्ते", "")
    assert model.keys["tokenizer.ggml.pre"] == name
    assert their_ids(model, tmp_path, text) == preset.tokenizer.encode(text)


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google/flan-t5-small"]
)
def test_real_tokenizers(name, tmp_path):
    preset = Preset(name)
    # This program never adds an end token, which T5's text has.
    expected = preset.tokenizer.backend.encode(AWKWARD).ids
    assert their_ids(described(preset), tmp_path, AWKWARD) == expected


def with_pieces(folder, kind, **settings):
    tiny.write_llama(folder, bos_token_id=1, eos_token_id=2)
    (folder / "tokenizer.json").unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=(written := io.BytesIO()),
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=kind == "Llama",
        user_defined_symbols=["<turn>"] * (kind == "Gemma"),
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(written.getvalue())
    config = {"tokenizer_class": f"{kind}Tokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))
    return Preset(folder)


@pytest.mark.parametrize(("kind", "settings"), [("Llama", {"legacy": True}), ("Gemma", {})])
def test_sentence_pieces(kind, settings, tmp_path):
    preset, text = with_pieces(tmp_path, kind, **settings), f"a{AWKWARD}</s>the<turn> cat"
    model = described(preset)
    assert (their_ids(model, tmp_path, text), model.notes) == (preset.tokenizer.encode(text), [])


@pytest.mark.parametrize("is_chat", [False, True])
def test_where_only_the_first_text_has_a_space_a_chat_model_gets_its_chats_right(is_chat, tmp_path):
    template = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]</s>{% endfor %}"
    preset = with_pieces(tmp_path, "Llama", chat_template=template if is_chat else None)
    model, text = described(preset), "[the cat]</s>[sat]</s>" if is_chat else "the cat sat"
    assert their_ids(model, tmp_path, text) == preset.tokenizer.encode("<s>" * is_chat + text)
    assert "only before the first text" in model.notes[0]


@pytest.mark.parametrize(
    ("cause", "steps", "options"),
    [
        ("cuts text into words", [pre_tokenizers.ByteLevel(True)], {}),
        ("cuts text into words", _splitting(r"\w+"), {}),
        ("normalizes text by Lowercase", _LLAMA3, {"normalizer": normalizers.Lowercase()}),
        ("normalizes text by NFKC", _LLAMA3, {"normalizer": normalizers.NFKC()}),
    ],
)
def test_a_tokenizer_that_gguf_cannot_hold_is_refused(cause, steps, options, tmp_path):
    with pytest.raises(kerasft.InputError, match=cause):
        described(trained(tmp_path, steps, **options))

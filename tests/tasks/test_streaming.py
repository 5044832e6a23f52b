import json

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import decoders

from kerasft.data.tokenizer import Tokenizer
from kerasft.formats.preset import Preset
from kerasft.generation.prompts import Prompt
from kerasft.generation.sampling import Stops
from kerasft.generation.streaming import Stream

STOP = 1
BYTES = [decoders.ByteFallback(), decoders.Fuse()]
DECODERS = {
    "llama": decoders.Sequence([decoders.Replace("▁", " "), *BYTES, decoders.Strip(" ", 1, 0)]),
    "gemma": decoders.Sequence([decoders.Replace("▁", " "), *BYTES]),
    "metaspace": decoders.Sequence([decoders.Metaspace(), *BYTES]),
}
# Each is encoded, and may then lose tokens from either end: that leaves broken characters.
FRAGMENTS = st.tuples(
    st.sampled_from([" ", " a", "a", "\n", "é", "€", "日本", "🙂", "\ufffd", "<s>"]),
    st.sampled_from([0, 0, 0, 1]),
    st.sampled_from([None, None, None, -1]),
)


@pytest.fixture(scope="module", params=["byte-level", *DECODERS])
def any_tokenizer(request, llama):
    if request.param == "byte-level":
        return Preset(llama).tokenizer
    pieces = ["<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    made.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    made.decoder = DECODERS[request.param]
    made.add_special_tokens(pieces[:2])
    return Tokenizer(json.loads(made.to_str()), {"eos_token": "</s>"}, "{{ messages }}")


def ids_of(tokenizer, text):
    return tokenizer.backend.encode(text).ids


@settings(max_examples=150)
@given(fragments=st.lists(FRAGMENTS, max_size=8), stops=st.booleans())
@example(fragments=[("\n", 0, None), ("€", 0, None), ("🙂", 0, -1)], stops=False)
def test_the_pieces_join_to_the_text_decoded_at_once(any_tokenizer, fragments, stops):
    ids = [i for text, start, end in fragments for i in ids_of(any_tokenizer, text)[start:end]]
    stops = stops or not ids
    stream = Stream(Prompt([0], any_tokenizer), ids + [STOP] * stops, Stops([STOP]))
    assert "".join(stream) == any_tokenizer.decode(ids)
    assert stream.is_cut != stops


def test_text_comes_before_the_next_token_is_asked_for(any_tokenizer):
    ids = ids_of(any_tokenizer, "a🙂 a a")
    tokens = iter(ids)
    pieces = iter(Stream(Prompt([0], any_tokenizer), tokens, Stops([STOP])))
    assert [next(pieces) for _ in range(4)] == ["a", "", "", ""]
    assert next(pieces) + next(pieces) == "🙂 a"
    assert list(tokens) == ids[-1:]


@given(text=st.text("a €", max_size=12), stop=st.text("a €", min_size=1, max_size=3))
def test_a_stream_never_shows_a_stop_string_or_its_start(any_tokenizer, text, stop):
    stops, ids = Stops([STOP], [stop], any_tokenizer.decode), [*ids_of(any_tokenizer, text), STOP]
    end = next(size for size in range(1, len(ids) + 1) if stops.end(ids[:size]))
    stream = Stream(Prompt([0], any_tokenizer), ids[:end], stops)
    assert "".join(stream) == any_tokenizer.decode(ids[:-1]).partition(stop)[0]

import jax
import keras
import numpy as np
import pytest

import kerasft
from kerasft.generation import block_by_block
from kerasft.generation.generator import Memory
from kerasft.generation.pool import Pool
from kerasft.generation.sampling import Sampling, Stops
from tests import tiny

PROMPTS = [tiny.token_ids(3, 70)[row, :length].tolist() for row, length in enumerate([3, 70, 20])]


@pytest.fixture
def model(llama):
    return kerasft.CausalLM.from_preset(llama)


@pytest.mark.parametrize("mesh", [None, {"tensor": 2}], ids=["one-device", "eight"])
def test_cached_batched_decoding_picks_what_the_whole_model_picks(family, mesh):
    if mesh:
        keras.distribution.set_distribution(kerasft.distribute(**mesh))
    model = kerasft.CausalLM.from_preset(family)
    replies = model.generate(PROMPTS, max_new_tokens=10, stop_token_ids=None)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        logits = model(np.pad(prompt + reply, (0, 70 - len(prompt)))[None])[0]
        assert np.argmax(logits[len(prompt) - 1 :][:10], -1).tolist() == reply


def test_each_row_stops_at_its_own_stop_token_or_limit(model):
    free = model.generate(PROMPTS, max_new_tokens=10, stop_token_ids=None)
    stop = free[0][3]
    stopped = model.generate(PROMPTS, 75, max_new_tokens=10, stop_token_ids=[stop])
    limited = [free[0], free[1][:5], free[2]]
    assert stopped == [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in limited]


def test_prompt_lengths_and_settings_share_one_compilation(model, caplog):
    def draw(length):
        settings = {"temperature": length / 10, "top_k": length, "min_p": length / 100}
        model.generate(
            [5] * length, max_new_tokens=length, repetition_penalty=1 + length, **settings
        )

    draw(1)
    with jax.log_compiles():
        for length in 7, 30:
            draw(length)
    assert "Compiling" not in caplog.text


def spied(monkeypatch, name):
    """The arguments and the result of each call of that method of any pool."""
    calls, own = [], getattr(Pool, name)

    def watched(*arguments):
        calls.append((*arguments[1:], own(*arguments)))
        return calls[-1][-1]

    monkeypatch.setattr(Pool, name, watched)
    return calls


@pytest.mark.parametrize("mesh", [None, {"tensor": 2}], ids=["one-device", "eight"])
def test_a_prompt_is_read_once_and_finished_rows_are_refilled(llama, mesh, monkeypatch):
    if mesh:
        keras.distribution.set_distribution(kerasft.distribute(**mesh))
    model, limits = kerasft.CausalLM.from_preset(llama), [70, *[3, 9] * 7, 3]
    prompts = [PROMPTS[2]] * 11 + [PROMPTS[0]] * 5

    def replies(size):
        found = model.generator(prompts, limits, Stops(), Sampling(1.0, seed=1), size)
        return [reply.ids for reply in found]

    all_at_once = replies(16)
    reads, steps = spied(monkeypatch, "read"), spied(monkeypatch, "advance")
    assert replies(4) == all_at_once
    assert [*map(len, all_at_once)] == limits
    assert len({tuple(reply[:3]) for reply in all_at_once}) > 8
    assert sorted(list(p) for read in reads for p in read[0]) == sorted(PROMPTS[::2])
    # The short replies pass through the other rows while the long one is written.
    assert sum(max(len(each.tokens) for each in step[-1].values()) for step in steps) == 70


def test_a_block_reads_the_training_weights_where_they_are(model, monkeypatch):
    expected = model.generate(PROMPTS[0], max_new_tokens=5)
    monkeypatch.setattr(block_by_block, "SMALLEST_VIEW", 4096)
    assert model.generate(PROMPTS[0], max_new_tokens=5) == expected
    weights, key = model.generator._decoder.weights(), "blocks/mlp/up/kernel"
    stack, view = model.backbone.values()[key], weights.turns[1].views[key]
    assert view.unsafe_buffer_pointer() == stack.unsafe_buffer_pointer() + view.nbytes


def test_a_stop_string_ends_a_reply_and_is_left_out(model):
    whole = model.generate("cat", max_new_tokens=30)
    stop = next(whole[i : i + 3] for i in range(4, 30) if whole[i : i + 3].isascii())
    assert model.generate("cat", max_new_tokens=30, stop_strings=stop) == whole.partition(stop)[0]
    prompt = model.tokenizer.encode("<|start|>user\ncat<|end|>\n<|start|>assistant\n")
    ids = model.generate(prompt, max_new_tokens=30, stop_strings=["never", stop])
    assert [stop in model.tokenizer.decode(each) for each in (ids[:-1], ids)] == [False, True]


def test_sampling_follows_the_seed_and_not_the_batch_size(model):
    def draw(**options):
        return model.generate(PROMPTS[::2], max_new_tokens=8, temperature=1.0, **options)

    assert draw(seed=1) == draw(seed=1, batch_size=1) != draw(seed=2)
    assert draw() != draw()
    assert draw(top_k=1) == model.generate(PROMPTS[::2], max_new_tokens=8)


def streamed(model, prompt, limit, stop_ids=(), memory=None, **sampling):
    return list(
        model.generator.stream(prompt, limit, Stops(stop_ids), Sampling(**sampling), memory)
    )


@pytest.mark.parametrize("by_slot", [True, False])
def test_a_chat_reads_only_what_is_new(model, monkeypatch, by_slot):
    monkeypatch.setattr(type(model.backbone.blocks.attention), "caches_by_slot", by_slot)
    memory, first = Memory(), PROMPTS[1]
    second = first + streamed(model, first, 6, memory=memory) + [7, 8, 9]
    # A template may write a reply otherwise than it was drawn.
    third = second[:-5] + PROMPTS[2] * 2
    expected = model.generate([second, third], max_new_tokens=6, stop_token_ids=None)
    reads = spied(monkeypatch, "read")
    assert streamed(model, second, 6, memory=memory) == expected[0]
    assert not reads
    assert streamed(model, third, 6, memory=memory) == expected[1]
    assert len(reads) == (not by_slot)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_k": 20, "seed": 3}])
def test_a_stream_has_the_tokens_of_generate(family, sampling):
    model = kerasft.CausalLM.from_preset(family)
    whole = model.generate(PROMPTS[0], max_new_tokens=10, stop_token_ids=None, **sampling)
    assert streamed(model, PROMPTS[0], 10, **sampling) == whole
    assert (
        streamed(model, PROMPTS[0], 10, whole[4:5], **sampling)
        == whole[: whole.index(whole[4]) + 1]
    )


def test_dora_is_applied_to_every_token_of_a_stream(model):
    model.enable_lora(4, use_dora=True)
    reply = streamed(tiny.stir_adapter(model), PROMPTS[0], 10)
    logits = model(np.array([PROMPTS[0] + reply]))[0]
    assert np.argmax(logits[len(PROMPTS[0]) - 1 : -1], -1).tolist() == reply


def test_a_stream_fills_its_cache_again_where_longrope_changes(tmp_path):
    rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    folder = tiny.write_llama(tmp_path, rope_scaling=rope, original_max_position_embeddings=24)
    model, sampling = kerasft.CausalLM.from_preset(folder), {"temperature": 1.0, "seed": 1}
    for limit in (5, 6, 12):
        whole = model.generate(PROMPTS[2], max_new_tokens=limit, stop_token_ids=None, **sampling)
        assert streamed(model, PROMPTS[2], limit, **sampling) == whole


@pytest.mark.parametrize("mesh", [None, {"tensor": 2}], ids=["one-device", "eight"])
def test_later_streams_compile_nothing(llama, mesh, caplog):
    if mesh:
        keras.distribution.set_distribution(kerasft.distribute(**mesh))
    model = kerasft.CausalLM.from_preset(llama)
    whole = model.generate(PROMPTS[2], max_new_tokens=9, stop_token_ids=None)
    with jax.log_compiles():
        streamed(model, PROMPTS[0], 4)
        assert "Compiling" in caplog.text
        caplog.clear()
        assert streamed(model, PROMPTS[2], 9) == whole
        streamed(model, [5] * 33, 10)
    assert "Compiling" not in caplog.text


def test_a_string_is_a_users_turn(model):
    ids = model.tokenizer.encode("<|start|>user\ncat<|end|>\n<|start|>assistant\n")
    expected = model.tokenizer.decode(model.generate(ids, max_new_tokens=6))
    assert model.generate("cat", max_new_tokens=6) == expected
    assert model.generate(tiny.chat("cat")["messages"], max_new_tokens=6) == expected


def test_a_reply_ends_where_learned_positions_do(gpt2):
    model = kerasft.CausalLM.from_preset(gpt2)
    assert len(model.generate([5] * 250, stop_token_ids=None)) == 6
    with pytest.raises(kerasft.InputError, match="256 tokens, which leaves no room"):
        model.generate([5] * 256)


@pytest.mark.parametrize(
    ("prompt", "options", "complaint"),
    [
        ([[]], {}, "empty"),
        ([999], {}, "Received: 999"),
        ({"role": "user"}, {}, "Received: dict"),
        ([{"role": "me", "content": ""}], {}, 'role is "me"'),
        ("a", {"top_p": 0.9}, "Give a temperature"),
        ("a", {"min_p": 0.1}, "Give a temperature"),
        ("a", {"repetition_penalty": 0}, "above 0"),
        ("a", {"stop_strings": [""]}, "not empty"),
        ("a", {"stop_token_ids": "<|end|>"}, "must be token ids"),
        ("a", {"max_new_tokens": 10**11}, "Lower max_new_tokens"),
        ("a", {"max_new_tokens": 0}, "at least 1"),
    ],
)
def test_a_bad_request_is_named(model, prompt, options, complaint):
    with pytest.raises(kerasft.InputError, match=complaint):
        model.generate(prompt, **options)

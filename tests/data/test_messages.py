"""Other tools' chats give the ids of OpenAI's form, and what would train wrongly is refused."""

import json

import pytest

import kerasft
from tests import tiny

ASKED, GOOD = tiny.chat("a cat", "sat")["messages"]
BAD = GOOD | {"content": "ran"}
RESULTS = [{"sky": "grey"}, {"sky": "blue"}]
CITIES = ["Tromsø", "Rome"]
OPENAI = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "A coat?"},
        {
            "role": "assistant",
            "content": "I will look.",
            "tool_calls": [tiny.call(city, n) for n, city in enumerate(CITIES)],
        },
        *({"role": "tool", "content": json.dumps(result)} for result in RESULTS),
        {"role": "assistant", "content": "Take one.", "reasoning_content": "It is grey."},
    ],
    "tools": tiny.TOOLS,
}
CAPITALS = json.loads(
    json.dumps(tiny.WEATHER).replace("object", "OBJECT").replace("string", "STRING")
)
GEMINI = {
    "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
    "contents": [
        {"role": "user", "parts": [{"text": "A "}, {"text": "coat?"}]},
        {
            "role": "model",
            "parts": [
                {"text": "I will look."},
                *({"functionCall": {"name": "weather", "args": {"city": c}}} for c in CITIES),
            ],
        },
        {"parts": [{"functionResponse": {"name": "weather", "response": r}} for r in RESULTS]},
        {
            "role": "model",
            "parts": [{"text": "It is grey.", "thought": True}, {"text": "Take one."}],
        },
    ],
    "tools": [{"functionDeclarations": [CAPITALS]}],
}
USES = [{"type": "tool_use", "id": c, "name": "weather", "input": {"city": c}} for c in CITIES]
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": "A coat?"},
        {"role": "assistant", "content": [{"type": "text", "text": "I will look."}, *USES]},
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "Tromsø", "content": json.dumps(RESULTS[0])},
                {"type": "tool_result", "content": [{"type": "text", "text": '{"sky": "blue"}'}]},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "It is grey.", "signature": "x"},
                {"type": "text", "text": "Take one."},
            ],
        },
    ],
    "tools": [{"name": "weather", "description": "Looks outside.", "input_schema": tiny.SCHEMA}],
}
CALLS = [json.dumps({"name": "weather", "arguments": {"city": city}}) for city in CITIES]
SWIFT = {
    "messages": [
        *OPENAI["messages"][:2],
        {"role": "assistant", "content": "I will look."},
        *({"role": "tool_call", "content": call} for call in CALLS),
        *({"role": "tool_response", "content": json.dumps(result)} for result in RESULTS),
        OPENAI["messages"][-1],
    ],
    "tools": json.dumps(tiny.TOOLS),
}


def snake_case(row):
    text = json.dumps(row)
    for word in "Instruction", "Call", "Response", "Declarations":
        text = text.replace(word, f"_{word.lower()}")
    return json.loads(text)


@pytest.mark.parametrize("row", [GEMINI, snake_case(GEMINI), ANTHROPIC, SWIFT])
def test_a_vendors_chat_gives_the_ids_of_openais(tokenizer, ids, caplog, row):
    tokenizer.chat_template = None
    assert ids([row]) == ids([OPENAI])
    assert "not used" not in caplog.text


def test_text_beside_a_tools_result_is_the_users_next_turn(tokenizer, ids):
    tokenizer.chat_template = None
    result, more = {"type": "tool_result", "content": "grey"}, {"type": "text", "text": "And?"}
    start = ANTHROPIC["messages"][:2]
    split = [{"role": "tool", "content": "grey"}, {"role": "user", "content": "And?"}]
    joined = {"role": "user", "content": [result, more]}
    assert ids([[*start, joined, GOOD]]) == ids([[*start, *split, GOOD]])


def test_contents_that_are_a_text_are_no_chat(texts):
    assert texts([{"contents": "a title", "text": "a"}]) == ["|a"]


def test_arguments_that_were_encoded_twice_are_refused_for_that(ids):
    row = tiny.tool_chat()
    function = row["messages"][1]["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(function["arguments"])
    with pytest.raises(kerasft.InputError, match="function.arguments was encoded as JSON twice"):
        ids([row])


@pytest.mark.parametrize("key", ["masked", "train_on_turn", "lossScale", "Trainable", "ignore"])
def test_an_unknown_mask_is_refused(ids, key):
    part = {"type": "text", "text": "sat", key: False}
    for reply in GOOD | {key: False}, GOOD | {"content": [part]}:
        with pytest.raises(kerasft.InputError, match=f"{key} looks like a mask"):
            ids([[ASKED, reply]])
    assert ids([[ASKED, GOOD | {key: None, "constraint": "none"}]]) == ids([[ASKED, GOOD]])


@pytest.mark.parametrize("empty", ["", " \n"])
@pytest.mark.parametrize(
    "make",
    [
        lambda r: {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": r}]},
        lambda r: tiny.chat("a", r, "b", "c"),
        lambda r: tiny.chat("a", [{"type": "text", "text": r}]),
        lambda r: {"prompt": "a", "completion": r},
        lambda r: {"prompt": "a", "completion": r, "thinking": "so"},
        lambda r: {"instruction": "a", "output": "b", "history": [["c", r]]},
        lambda r: {"prompt": "a", "chosen": r, "rejected": "b"},
        lambda r: {"prompt": "a", "completion": r, "label": True},
    ],
)
def test_an_empty_reply_is_a_bad_row(ids, tokenizer, make, empty):
    tokenizer.use_default_template()
    with pytest.raises(kerasft.InputError, match="(?s)row 1: .*empty.*--skip-bad-rows"):
        ids([make("x"), make(empty)])
    assert ids([make("x"), make(empty)], skip_bad_rows=True) == ids([make("x")])


@pytest.mark.parametrize(
    "row",
    [
        [ASKED, GOOD | {"content": "", "weight": 0}, ASKED, GOOD],
        {"prompt": "a", "chosen": "b", "rejected": ""},
        {"prompt": "a", "completion": "", "label": False},
    ],
)
def test_an_empty_reply_that_is_not_imitated_is_kept(ids, row):
    assert len(ids([row])) == 1


@pytest.mark.parametrize(
    "spell",
    [
        lambda turns: json.dumps({"tools": tiny.TOOLS, "messages": turns}),
        lambda turns: repr({"messages": turns, "tools": tiny.TOOLS}),
        lambda turns: {"messages": turns, "tools": tiny.TOOLS},
    ],
)
def test_sides_that_spell_out_chats_are_read_as_chats(tokenizer, ids, spell):
    tokenizer.chat_template = None
    found = ids([{"chosen": spell([ASKED, GOOD]), "rejected": spell([ASKED, BAD])}])
    plain = {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "tools": tiny.TOOLS}
    assert found == ids([plain])
    assert ids([{"prompt": spell([ASKED]), "chosen": "sat", "rejected": "ran"}]) == found
    demo = {"prompt": spell([ASKED]), "completion": json.dumps([GOOD])}
    assert ids([demo]) == ids([{"messages": [ASKED, GOOD], "tools": tiny.TOOLS}])


def test_json_that_a_reply_is_to_write_stays_text(texts, ids):
    chat, other = json.dumps({"messages": [ASKED]}), '[{"name": "Bo", "role": "user"}]'
    assert texts([{"prompt": "Write a chat.", "completion": chat}]) == [f"Write a chat.|{chat}"]
    assert other in texts([{"prompt": "a", "chosen": other, "rejected": "b"}])[0]
    assert ids([{"prompt": [ASKED], "completion": chat}]) == ids([tiny.chat("a cat", chat)])


@pytest.mark.parametrize(
    "row",
    [
        tiny.chat("<image>Who?", "Kane") | {"images": ["1.jpg"]},
        tiny.chat("<audio>Who?", "Kane") | {"audios": ["1.mp3"]},
        {"prompt": "<video>", "chosen": "a", "rejected": "b", "Videos": ["1.mp4"]},
        {"text": "<|image_1|> A cat", "image": "1.jpg"},
        {"question": "Who?", "answer": "Kane", "image": {"bytes": "x"}},
        [ASKED | {"images": ["1.jpg"]}, GOOD],
        {"contents": [{"parts": [{"fileData": {"fileUri": "1.jpg"}}]}]},
        [ASKED | {"content": [{"type": "tool_result", "content": [{"type": "image"}]}]}, GOOD],
    ],
)
def test_a_row_with_a_picture_a_sound_or_a_video_is_refused(ids, row):
    with pytest.raises(kerasft.InputError, match="takes only text|is not given|Expected text"):
        ids([row])


def test_a_row_that_needs_no_picture_is_read(ids):
    tag, row = tiny.chat("What is <image> in SVG?", "A tag."), {"question": "a", "answer": "b"}
    assert ids([tag | {"images": []}]) == ids([tag])
    columns = {"prompt": "question", "completion": "answer"}
    assert ids([row | {"image": "logo.png"}], columns=columns) == ids([row])

"""Calls are read as TRL's copies of the families' templates write them."""

from pathlib import Path

import pytest
import trl
from transformers.utils import get_json_schema

from kerasft.data.chats.calls import CallForm
from kerasft.data.chats.messages import Call, Chat, Message
from kerasft.data.encoding import encode_prompt
from kerasft.rewards.tools import Tools

# Each template's tokens that end a turn.
ENDS = {
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "llama3_1": ["<|eot_id|>"],
    "gptoss": ["<|call|>", "<|return|>"],
    "glm4moe": ["<|observation|>", "<|user|>"],
    "gemma4": ["<|tool_response>", "<turn|>"],
    "mistral_medium_3_5": ["</s>"],
    "lfm2_2_5": ["<|im_end|>"],
    "olmo3_instruct": ["<|im_end|>", "</s>"],
    "nemotron_3_nano": ["<|im_end|>"],
}


def book(city: str, nights: int, pets: bool = False) -> str:
    """Books a room.

    Args:
        city: Where it is,
            by its name.
        nights: For how long.
        pets: Whether any come.
    """


def test_a_schema_is_transformers():
    theirs = get_json_schema(book)
    theirs["function"].pop("return")
    properties = theirs["function"]["parameters"]["properties"]
    properties["city"]["description"] = " ".join(properties["city"]["description"].split())
    assert Tools([book]).schemas == [theirs]


@pytest.mark.parametrize("name", ENDS)
@pytest.mark.parametrize(
    "arguments", [{"city": "São 7", "nights": 2, "pets": True}, {"nights": 1, "city": "12"}, {}]
)
def test_a_call_is_read_and_its_result_follows_as_the_template_has_it(name, arguments, tokenizer):
    source = Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja"
    stop_ids, schemas = tokenizer.register(ENDS[name]), Tools([book]).schemas
    tokenizer.chat_template = source.read_text()
    form, call = CallForm(tokenizer, schemas, stop_ids), Call("book", arguments, "call00000")
    result = Message("tool", "Done </s>", labels=(("name", "book"), ("tool_call_id", call.id)))
    turns = Message("user", "A room."), Message("assistant", "", calls=(call,)), result
    whole, after = (
        encode_prompt(tokenizer, Chat(turns, schemas)),
        form.results([call], [result.content]),
    )
    assert whole[-len(after) :] == after
    assert whole[-len(after) - 1] in stop_ids
    assert 1 not in after
    reply = tokenizer.decode(whole[: -len(after) - 1]).rpartition("A room.")[2]
    assert form.read(reply)[1] == [call]
    assert form.read("No call here.") == ("No call here.", [])

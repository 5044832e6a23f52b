"""Every template that TRL ships, without its generation tags, against transformers.

`pytest tests/parity/test_templates.py -s -k count` prints the counts that the docs give.
"""

import collections
import copy
import itertools
import json
import re
from pathlib import Path

import pytest
import transformers
import trl

import kerasft
from kerasft.data.tokenizer import Tokenizer
from tests import tiny

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
TAG = r"(%-?\s*){}generation\b"
# What these models' own tokenizers hold as single tokens.
MARKER = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]'
    r"|</?(?:think|assistant|tool_call)>"
)
# How each family ends a reply, read from the templates. The first name that fits counts.
ENDS = {
    "cohere2": "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>",
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "diffusion_gemma|gemma4": "<turn|>",
    "gemma": "<end_of_turn>",
    "glm.*training": "<|user|>",
    "glm": ("", "</s>"),
    "gptoss": ("<|end|>", "<|return|>"),
    "idefics|smolvlm": "<end_of_utterance>",
    "inkling": "<|end_message|><|content_model_end_sampling|>",
    "laguna_v[34]": "</assistant>",
    "laguna": "\n</assistant>",
    "llama": "<|eot_id|>",
    "llava|mistral": "</s>",
    "muse": "<|eot|>",
    "olmo3_instruct.*training": "<|im_end|>",
    "olmo3": ("<|im_end|>", "</s>"),
    "phi3|phi4_mini": "<|end|>",
    "lfm2|nemotron|phi4|qwen|smollm": "<|im_end|>",
}
# Where a chat has tools, the model chooses between this header and a call's.
CHOICES = {"gptoss": "<|channel|>final<|message|>", "inkling": "<|content_text|>"}
CHOICES["muse"] = "user<|message|>"
EMPTY_REASONING = r"(<think>)?\s*</think>|<\|channel>thought\s*<channel\|>"
SYSTEM = {"role": "system", "content": "Be brief."}
CHATS = {
    "one turn": tiny.chat("Say naïve twice.", "naïve naïve"),
    "many turns": tiny.chat("Say yes.", "yes", "user?", "user", "More?", "No,\nsorry."),
    "system": {"messages": [SYSTEM, *tiny.chat("Who is there?", "Me.", "Who?", "I.")["messages"]]},
    "tools": tiny.tool_chat(),
}


def by_name(table, name, default=None):
    return next((value for pattern, value in table.items() if re.match(pattern, name)), default)


def tokenizers(name):
    # Another tag in each one's place trims the same white space.
    source = re.sub(TAG.format("end"), r"\1endif", (FOLDER / f"{name}.jinja").read_text())
    source = re.sub(TAG.format(""), r"\1if true", source)
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    ours = Tokenizer(tiny._tokenizer_definition(), special, source)
    ours.add_tokens(sorted(set(MARKER.findall(source))))
    backend = transformers.tokenization_utils_tokenizers.TokenizerFast
    definition = backend.from_str(ours.texts()["tokenizer.json"])
    return ours, transformers.PreTrainedTokenizerFast(
        tokenizer_object=definition, chat_template=source, **special
    )


def spellings(chat):
    """The ways that a user of transformers might have to write this chat for a template."""
    for parts, blank, as_object in itertools.product((False, True), ("", None, ...), (True, False)):
        messages = copy.deepcopy(chat["messages"])
        for message in messages:
            for call in message.get("tool_calls", ()) if as_object else ():
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            if blank is not ...:
                message.setdefault("content", blank)
            if parts and isinstance(message.get("content"), str):
                message["content"] = [{"type": "text", "text": message["content"]}]
        yield messages


def expected_ids(theirs, chat):
    """Of each spelling whose every word transformers' rendering shows, and shows as text."""
    words = [message.get("content", "Troms") for message in chat["messages"]]
    for messages in spellings(chat):
        try:
            text = theirs.apply_chat_template(messages, tools=chat.get("tools"), tokenize=False)
        except Exception:
            continue
        if all(word in text for word in words) and not re.search(
            r"""\\"city|'(city|type)':""", text
        ):
            ids = theirs.apply_chat_template(messages, tools=chat.get("tools"), return_dict=False)
            yield list(ids)


def check(name, kind, ours, theirs):
    """Gives what became of the chat, or fails if that is silently wrong."""
    chat, outcome = CHATS[kind], "exact"
    expected = list(expected_ids(theirs, chat))
    if not expected and kind == "system":
        _, first, *rest = chat["messages"]
        folded = [first | {"content": f"{SYSTEM['content']}\n\n{first['content']}"}, *rest]
        expected, outcome = list(expected_ids(theirs, {"messages": folded})), "system folded"
    if not expected:
        with pytest.raises(kerasft.InputError, match="The model's chat template"):
            kerasft.load_dataset([chat], ours, max_length=9999)
        return "refused, as transformers cannot show it"
    (example,) = kerasft.load_dataset([chat], ours, max_length=9999).examples
    ids, end = example.ids.tolist(), by_name(ENDS, name)
    middle, last = (end, end) if isinstance(end, str) else end
    if not middle:
        assert ids.pop() == theirs.eos_token_id
        outcome = "exact, and then an end token"
    assert ids in expected

    found = tiny.trained_text(example, ours)
    replies = [
        m["content"] for m in chat["messages"] if m["role"] == "assistant" and "content" in m
    ]
    if kind == "tools":
        check_call(found.pop(0), name, theirs)
        replies = [by_name(CHOICES, name, "") + reply for reply in replies]
    assert found == [reply + middle for reply in replies[:-1]] + [replies[-1] + last]
    return outcome


def check_call(trained, name, theirs):
    """A call is all that a chat ending in it has after its prompt, but for empty reasoning."""
    chat = {"messages": CHATS["tools"]["messages"][:2], "tools": tiny.TOOLS}
    asking = {"messages": chat["messages"][:1], "tools": tiny.TOOLS}
    wanted = set()
    for ids in expected_ids(theirs, chat):
        written = theirs.decode(ids).partition("coat?")[2]
        prompts = (
            theirs.apply_chat_template(m, add_generation_prompt=True, tokenize=False)
            for m in itertools.islice(spellings(asking), 1)
        )
        header = re.split(r"\n?</?think>|<\|channel>", next(prompts).partition("coat?")[2])[0]
        body = re.sub(rf"^\s*({EMPTY_REASONING}| to=(?=weather))", "", written[len(header) :])
        if written.startswith(header):
            wanted.add(body.strip())
    # OLMo ends a chat's last turn with another token.
    assert trained.strip() in wanted | {body.replace("</s>", "<|im_end|>") for body in wanted}


@pytest.mark.parametrize("name", NAMES)
def test_the_ids_are_transformers_and_the_replies_are_trained(name):
    both = tokenizers(name)
    outcomes = {kind: check(name, kind, *both) for kind in CHATS}
    assert [kind for kind in CHATS if outcomes[kind].startswith("refused")] in ([], ["tools"])


def test_the_count_of_exact_templates():
    counts = collections.Counter()
    for name in NAMES:
        both = tokenizers(name)
        counts.update((kind, check(name, kind, *both)) for kind in CHATS)
    print(len(NAMES), "templates", *sorted(counts.items()), sep="\n")
    assert counts["many turns", "exact"] >= 0.95 * len(NAMES) > 100

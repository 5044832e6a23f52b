"""Prompts and labelled texts, as people save them."""

import pytest

import kerasft
from kerasft.data.class_labels import MULTI, REGRESSION, SINGLE, Classes
from kerasft.data.labelled import Labelled
from tests import tiny

ASKED = "<s><|start|>user\ncat<|end|>\n<|start|>assistant\n"
TURN = {"role": "user", "content": "cat"}


@pytest.mark.parametrize(
    ("row", "columns", "shown", "answer"),
    [
        ({"prompt": "cat", "answer": "dog"}, None, "cat", "dog"),
        ({" Question": "cat", "Solution": "dog", "text": "all"}, None, "cat", "dog"),
        ({"prompt": [TURN]}, None, [TURN], None),
        (tiny.chat("cat", "dog"), None, [TURN], "dog"),
        ({"act": "cat", "prompt": "dog"}, {"prompt": "act", "answer": "prompt"}, "cat", "dog"),
        ({"instruction": "cat", "input": "", "output": 7}, None, "cat", 7),
    ],
)
def test_a_prompt_is_found_with_its_answer(tokenizer, row, columns, shown, answer):
    data = kerasft.load_prompts([row | {"level": 2}], tokenizer, columns=columns)
    (question,) = data.examples.annotations()
    assert tokenizer.decode(data.examples[0].ids) == ASKED
    assert (question.shown, question.columns.get("answer"), question.columns["level"]) == (
        shown,
        answer,
        2,
    )


def test_copies_of_a_prompt_are_held_out_together_and_columns_are_in_the_fingerprint(tokenizer):
    rows = tiny.prompts(10)
    data, changed = (
        kerasft.load_prompts([*rows, *more], tokenizer)
        for more in (rows, [*rows[:-1], rows[-1] | {"answer": "x"}])
    )
    train, held_out = ({q.shown for q in side.examples.annotations()} for side in data.split(0.3))
    assert (len(train), len(held_out), train & held_out) == (7, 3, set())
    assert data.fingerprint != changed.fingerprint


@pytest.mark.parametrize(
    "content",
    [
        "Tickets\n\nText;Label\nthe cat;Bug \n;\nthe dog <|end|>;other\n",
        "id\tcategory\tbody\n1\tbug\tthe cat\n2\t1\tthe dog <|end|>\n",
    ],
)
def test_a_table_gives_its_texts_and_classes(tokenizer, tmp_path, content):
    (path := tmp_path / "tickets.csv").write_text(content)
    data = kerasft.load_labelled(path, tokenizer, shuffle=False)
    assert [tokenizer.decode(each.ids) for each in data.examples] == [
        "<s>the cat",
        "<s>the dog <|end|>",
    ]
    assert data.added_ids == [0]
    assert Classes.named(["bug", "other"]).targets(data.examples.annotations()).tolist() == [
        [0],
        [1],
    ]


@pytest.mark.parametrize(
    ("labels", "names", "problem", "targets"),
    [
        (["bug", "Bug", "bug ", "bug", "ask"], ("ask", "bug"), SINGLE, [[1], [1], [1], [1], [0]]),
        (["10", "9", "9.0", "9"], ("9", "10"), SINGLE, [[1], [0], [0], [0]]),
        (["caf\xe9", "cafe\u0301", "caf\xe9", "a"], ("a", "caf\xe9"), SINGLE, [[1], [1], [1], [0]]),
        (["1", "0.5"], ("LABEL_0",), REGRESSION, [[1], [0.5]]),
        (["a", "b", "b; a"], ("a", "b"), MULTI, [[0, -1], [1, -1], [1, 0]]),
        (["Rome, Italy", "Oslo"], ("Oslo", "Rome, Italy"), SINGLE, [[1], [0]]),
        ([("0.5", "1"), ("2", "3")], ("LABEL_0", "LABEL_1"), REGRESSION, [[0.5, 1], [2, 3]]),
        ([("b",), ()], ("b",), MULTI, [[0], [-1]]),
        ([("0", "1.0"), ("1", "1")], ("LABEL_0", "LABEL_1"), MULTI, [[1, -1], [0, 1]]),
    ],
)
def test_the_classes_follow_from_the_labels(labels, names, problem, targets):
    assert (classes := Classes.of_labels(labels)) == Classes(names, problem)
    assert classes.targets([Labelled("", "", label) for label in labels]).tolist() == targets


def test_a_label_that_may_be_several_is_refused():
    with pytest.raises(kerasft.InputError, match="'bug,ui' may be one class or several"):
        Classes.of_labels(["bug", "bug,ui"])


@pytest.mark.parametrize("column", ["completion", "reply", "Answer"])
def test_a_reply_is_read_with_its_prompt(tokenizer, column):
    data = kerasft.load_labelled([{"prompt": "cat", column: "dog", "label": 1}], tokenizer)
    assert tokenizer.decode(data.examples[0].ids).startswith(f"{ASKED}dog")


def test_renamed_columns_have_one_order_in_every_process(tokenizer):
    """The fingerprint depends on it, and a set's order varies."""
    columns = {name: name * 2 for name in "gfedcb"}
    row = {"prompt": "cat"} | dict.fromkeys(columns.values(), 1)
    (found,) = kerasft.load_prompts([row], tokenizer, columns=columns).examples.annotations()
    assert [*found.columns][-6:] == sorted(columns)


@pytest.mark.parametrize("stray", ["n/a", "NaN", "#DIV/0!", "4,5"])
def test_a_stray_label_does_not_turn_numbers_into_classes(stray):
    labels = ["4", "5", "1.5", stray]
    with pytest.raises(kerasft.InputError, match=f"'{stray.lower()}' is not one"):
        Classes.of_labels(labels)
    assert Classes.of_labels(labels, SINGLE).names == ("1.5", "4", "5", stray)


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"text": "a", "label": "bgu"}, "the label 'bgu' is not one of 1, 2, bug"),
        ({"text": "a", "label": 0}, "the label '0' is not one of"),
        ({"text": "a", "label": ["1", "2"]}, "this model gives one of"),
        ({"text": "a", "label": " "}, "Expected a label"),
        ({"text": "", "label": "1"}, "Expected a text"),
        ({"text": "a", "queue": "1"}, "--columns label=NAME"),
        ({"text": "a", "rating": 1, "intent": "b"}, "--columns label=intent or"),
    ],
)
def test_a_bad_row_is_named(tokenizer, row, complaint):
    classes = Classes.named(["1", "2", "bug"])
    with pytest.raises(kerasft.InputError, match=complaint):
        classes.targets(kerasft.load_labelled([row], tokenizer).examples.annotations())

import math

import numpy as np
import pytest

import kerasft
from kerasft.data.prompts import Question
from kerasft.rewards.scoring import Answered, Rewards


def scores(rewards, *pairs):
    answers = [
        Answered(Question(f"line {n}", "?", "?", {"answer": right}), reply, [n])
        for n, (reply, right) in enumerate(pairs, 1)
    ]
    return Rewards(rewards)(answers)


@pytest.mark.parametrize(
    ("name", "reply", "answer", "reward"),
    [
        ("exact_match", " Paris\n", "Paris", 1),
        ("exact_match", "paris", "Paris", 0),
        ("exact_match", [{"role": "assistant", "content": "7"}], 7, 1),
        ("exact_match", "7", None, math.nan),
        ("last_number", "3 boxes make $1,200.", "2 * 600 #### 1200", 1),
        ("last_number", "It is 2.50", 2.5, 1),
        ("last_number", "It is .5", "0.5", 1),
        ("last_number", "From 3-5", "5", 1),
        ("last_number", "It is -5", "5", 0),
        ("last_number", "1,2,3", "3", 1),
        ("last_number", "None", "4", 0),
        ("json", ' {"a": [1]} ', None, 1),
        ("json", "12", None, 0),
        ("json", '{"a": NaN}', None, 0),
        ("json", "[" * 10_000, None, 0),
        (r"regex:^<a>.*\d</a>$", "<a>\n1</a>", None, 1),
        (r"regex:a.py:b", "a_py", None, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_built_in_reward(name, reply, answer, reward):
    np.testing.assert_equal(scores(name, (reply, answer)).values, [[reward]])


def test_functions_may_be_async_change_their_inputs_log_and_share_a_name():
    async def reward(completions, log_metric, **columns):
        log_metric("seen", len(completions))
        return np.array([len(completions.pop()), 0])

    found = scores([reward, reward], ("a", 1), ("bcd", 2))
    assert (found.values.tolist(), found.logged) == ([[3, 3], [0, 0]], {"seen": 2})
    assert [*Rewards([reward, reward, "regex:a"]).functions] == ["reward", "reward_2", "regex"]


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (
            lambda completions: [*map(int, completions)],
            r"ValueError.*for line 2, and the completion 'x'",
        ),
        (
            lambda completions: [1],
            "gave 1 rewards for 2 completions, in the batch that begins with line 1",
        ),
        (lambda completions: 1.0, "gave 1.0 for 2"),
        (lambda completions: [1, math.nan], "gave nan, for line 2"),
        (lambda completions: ["1", 1], "gave '1', for line 1"),
        (lambda completions, solution: [], 'takes "solution".*it has: answer'),
    ],
)
def test_a_fault_is_named_with_its_row(function, complaint):
    with pytest.raises(kerasft.InputError, match=complaint):
        scores(function, ("1", 1), ("x", 2))

"""Print a model's reply to each prompt. Greedy unless --temperature is given."""

from dataclasses import dataclass

from kerasft._internal.errors import InputError
from kerasft.cli import keyboard, replying
from kerasft.cli.parsing import POSITIONAL
from kerasft.recipes.values import Prompts, setting


@dataclass(frozen=True)
class Arguments(replying.Arguments):
    prompts: list[str] = setting(
        POSITIONAL, Prompts, "PROMPT", "a user's turn, in quotes; or - for all of standard input"
    )


def run(arguments: Arguments) -> None:
    if arguments.prompts.count("-") > 1:
        raise InputError("Standard input is one prompt, and can be read once. Give one -.")
    if arguments.output and len(arguments.prompts) > 1:
        raise InputError(
            f"--output holds one reply. Give one prompt, not {len(arguments.prompts)}."
        )
    setup = replying.Setup(arguments)
    prompts = [_piped() if prompt == "-" else prompt for prompt in arguments.prompts]
    from kerasft.distribution import hosts

    hosts.require_same({"the prompts": prompts})
    for prompt in prompts:
        replying.require_utf8("A prompt", prompt)
    setup.check(prompts[0])
    replies = setup.replies(setup.load_model(), prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        setup.show(prompt, reply)


def _piped() -> str:
    if not (text := keyboard.whole_text()):
        raise InputError("The prompt - reads standard input, which is empty. Pipe a text into it.")
    return text

"""Print a model's reply to each prompt. Greedy unless --temperature is given."""

import argparse

from kerasft.cli import replying


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", nargs="+", metavar="PROMPT", help="a user's turn; quote it")
    replying.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    setup = replying.Setup(arguments)
    for prompt in arguments.prompts:
        replying.require_utf8("A prompt", prompt)
    model, limit = setup.load_model(), arguments.max_new_tokens
    replies = model.generate(arguments.prompts, max_new_tokens=limit, **vars(setup.sampling))
    for prompt, reply in zip(arguments.prompts, replies, strict=True):
        print(replying.as_json(prompt, reply) if arguments.json else replying.printable(reply))

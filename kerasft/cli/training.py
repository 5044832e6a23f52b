"""What the training commands share."""

import time
from dataclasses import replace
from typing import ClassVar

from kerasft._internal.errors import InputError
from kerasft.cli import parsing
from kerasft.recipes.choosing import read_config
from kerasft.recipes.settings import FIELDS, FOREIGN, HARDWARE


class Arguments(parsing.Arguments):
    command: ClassVar[str]
    takes_config = True

    def __init_subclass__(cls) -> None:
        cls.takes = FIELDS.keys() - {*HARDWARE, *FOREIGN[cls.command]}


def run(arguments: Arguments) -> int:
    began, command = time.monotonic(), arguments.command
    settings = replace(arguments.settings(), command=command)
    stored = read_config(arguments.config, arguments.given)
    if foreign := [
        name
        for name in FOREIGN[command]
        if stored.get(name) not in (None, False, FIELDS[name].default)
    ]:
        raise InputError(
            f"{arguments.config} sets {foreign[0]}, which `kerasft {command}` does not have. "
            "Remove it, or use the command that has it."
        )
    from kerasft.recipes.training import Run

    with Run(settings, began) as training:
        if training.finished:
            length = "--max-tokens" if settings.max_tokens else "--epochs or --max-steps"
            length = "--early-stopping-patience" if training.outcome.stopped_early else length
            print(f"This run has already finished. Raise {length} to extend it.")
            status = training.push_again()
        else:
            status = training.train(training.load_model())
    if not training.finished:
        print(f"The run in {training.folder.path} has steps left.")
        return status
    for line in training.outcome.describe(training.folder.path):
        print(line)
    print(f"The {'adapter' if training.uses_lora else 'model'} is in {training.folder.model}")
    if training.folder.report.exists():
        print(f"The report is {training.folder.report}")
    return status

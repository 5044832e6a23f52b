"""Train a reward model, which scores a chosen reply above a rejected one."""

from kerasft.cli import training

run = training.run


class Arguments(training.Arguments):
    command = "reward"

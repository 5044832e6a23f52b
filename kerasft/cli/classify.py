"""Train a classifier on texts with labels: one of several, any of them, or a number."""

from kerasft.cli import training

run = training.run


class Arguments(training.Arguments):
    command = "classify"

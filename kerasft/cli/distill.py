"""Learn a teacher's distribution over each next token, on the data's replies or the model's own."""

from kerasft.cli import training

run = training.run


class Arguments(training.Arguments):
    command = "distill"

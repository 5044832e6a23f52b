"""Learn from rewards: the model writes several completions of each prompt, and they are scored."""

from kerasft.cli import training

run = training.run


class Arguments(training.Arguments):
    command = "grpo"

"""Scores a model on the tasks of lm-evaluation-harness, which the `lm-eval` extra installs."""

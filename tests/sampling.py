"""Keeps a whole matrix of cases within CI's time."""

import pytest


def sampled(cases, in_ci):
    """The others run under `make test-exhaustive`."""
    assert all(case in cases for case in in_ci)
    return [pytest.param(c, marks=() if c in in_ci else pytest.mark.exhaustive) for c in cases]

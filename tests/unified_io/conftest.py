import jax
import pytest

import kerasft
from tests.unified_io import small


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return small.write(tmp_path_factory.mktemp("unified-io"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return small.write_t5x(tmp_path_factory.mktemp("t5x") / "large-3m")


@pytest.fixture(scope="session")
def model(saved):
    """For the tests that leave it as it is."""
    with kerasft.distribute(devices=jax.devices()[:1]).scope():
        return kerasft.Seq2SeqLM.from_preset(saved)

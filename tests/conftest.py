# ruff: noqa: E402 (the environment is set before the libraries read it)
import gc
import importlib.metadata
import os
import signal

from tests import environment

environment.clean()
# Before JAX starts: eight simulated devices, and quick compilation.
if os.environ.get("KERASFT_TEST_GPU"):
    os.environ["JAX_PLATFORMS"] = "cuda,cpu"
else:
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XLA_FLAGS"] = (
        "--xla_force_host_platform_device_count=8 --xla_backend_optimization_level=0"
    )
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        os.environ["XLA_FLAGS"] += (
            " --xla_cpu_use_fusion_emitters=false --xla_llvm_disable_expensive_passes=true"
            " --xla_cpu_parallel_codegen_split_count=1"
        )
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
# PyTorch's idle threads spin, on the core that the other worker needs.
os.environ["OMP_NUM_THREADS"] = "1"
# Many tests start a Python, and each would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["KERAS_BACKEND"] = "jax"
# Or `datasets` would tell its makers of each load.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"

import huggingface_hub.constants
import huggingface_hub.utils
import hypothesis
import jax
import keras
import pytest

import kerasft
from kerasft.formats.preset import Preset
from tests import compile_cache, hub, tiny, tiny_t5

compile_cache.turn_on()
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk every imported module."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 50)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU; `make test-gpu` uses one if it is there")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["KERASFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_environment():
    with environment.restored():
        yield


@pytest.fixture(autouse=True)
def _one_device():
    keras.distribution.set_distribution(kerasft.distribute(devices=jax.devices()[:1]))


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.write_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return tiny_t5.write(tmp_path_factory.mktemp("t5"))


@pytest.fixture(params=["llama", "gpt2"])
def family(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def ctrl_c():
    """A shell starts a background job with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    """This process's hub client talks to it alone, as a user who may write."""
    is_httpx = hasattr(huggingface_hub, "close_session")  # Before 1.0 it uses requests.
    close_session = (
        huggingface_hub.close_session if is_httpx else huggingface_hub.utils.reset_sessions
    )
    with hub.serve({}, tmp_path / "hub") as server:
        template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        constants = {"ENDPOINT": server.address, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        constants |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        constants |= {"HF_TOKEN_PATH": str(tmp_path / "token"), "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        # huggingface-hub 0.36 downloads by a copy of it.
        monkeypatch.setattr(
            "huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False
        )
        monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        close_session()
        yield server
    close_session()


@pytest.fixture
def tokenizer(llama):
    return Preset(llama).tokenizer


@pytest.fixture
def chats_file(tmp_path):
    return tiny.write_rows(tmp_path / "chats.jsonl", tiny.chats(24))

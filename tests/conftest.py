"""Markers, seeding and the `device` fixture."""

import contextlib
import functools
import os
import random

import pytest
import torch

from gemmsmith._core import settings
from gemmsmith._core.device import held

pytest.register_assert_rewrite("support")

# Also slow, as they run a compiler: the users of these fixtures, and these tests.
COMPILING_FIXTURES = {"emulate", "project"}
COMPILING_TESTS = {
    "test_every_output_is_covered_once",
    "test_gathering_and_activating_compile_without_each_other",
    "test_an_activation_is_its_row_and_its_struct",
    "test_a_format_is_its_row_and_its_codec",
}


def pytest_addoption(parser):
    parser.addoption("--arch", help="run this architecture of the build, such as the stand-in sm_80@sm_90")
    parser.addoption("--compilers", metavar="FOLDER", help="where .ci/oldest has put the oldest compilers")
    parser.addoption("--emulate", metavar="GFX", help="run the GPU tests on the host's emulation of this AMD GPU")
    parser.addoption("--shared-bytes", type=int, help="let selection see no more shared memory a block than this")


def pytest_configure(config):
    held.update(
        arch=config.getoption("emulate") or config.getoption("arch"), shared_bytes=config.getoption("shared_bytes")
    )
    if config.getoption("emulate"):
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # which skips the tests of graphs and of the allocator
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.originalname in COMPILING_TESTS or not COMPILING_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    if not torch.cuda.is_available() and not config.getoption("emulate"):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def emulate(tmp_path_factory):
    """Takes an AMD architecture, and gives a context in which the operators run its kernels on the host."""
    from codegen.toolchain import locate_clang
    from native.wave64 import emulated

    if locate_clang() is None:
        pytest.skip("needs clang")
    return functools.partial(emulated, folder=tmp_path_factory.getbasetemp() / "wave64")


@pytest.fixture
def unconfigured(monkeypatch):
    """The settings of a new process, which are forgotten after the test."""
    monkeypatch.setattr(settings, "_changes", [])
    monkeypatch.setattr(settings, "_given", None)
    monkeypatch.setattr(settings, "_from_environment", settings._from_environment.__wrapped__)


@pytest.fixture
def forget_compiled_code():
    yield
    torch.compiler.reset()


@pytest.fixture
def pretended(monkeypatch):
    """An H100 that only plans."""
    from tune_support import pretend

    with pretend(monkeypatch) as gpu:
        yield gpu


@pytest.fixture(scope="module")
def sglang_rank(tmp_path_factory):
    """The global state that SGLang's layers need."""
    from sglang_layers import single_rank

    with pytest.MonkeyPatch.context() as patch, single_rank(tmp_path_factory.mktemp("rank"), patch), torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def _fresh_state(request):
    """Give every test the same random numbers, and no stale result that could pass for a right one."""
    random.seed(0)
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        if request.node.get_closest_marker("gpu") and (arch := request.config.getoption("emulate")):
            stack.enter_context(request.getfixturevalue("emulate")(arch))
        elif request.node.get_closest_marker("gpu"):
            from support import poison_freed_memory

            poison_freed_memory("cuda")
        yield
    if request.node.get_closest_marker("large"):
        torch.cuda.empty_cache()  # other test processes share the card

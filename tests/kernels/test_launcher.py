"""The native launcher, against a mock driver.

A process keeps the first libcuda.so.1 it loads, so each scenario runs in a new one, with this file as its script.
"""

import contextlib
import ctypes
import gc
import json
import os
import re
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    from codegen.cuda_compiler import locate_nvcc
    from codegen.toolchain import find_cxx
    from native import tiny_build

    if locate_nvcc() is None:
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("driver")
    compile_mock = [locate_nvcc(), "-c", "-std=c++20", "-Xcompiler=-fPIC", "mock_driver.cpp"]
    subprocess.run(
        [*compile_mock, "-o", folder / "mock.o"], cwd=Path(__file__).parents[1] / "support/native", check=True
    )
    subprocess.run([*find_cxx().command, "-shared", "mock.o", "-o", "libcuda.so.1"], cwd=folder, check=True)
    return {
        **os.environ,
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        "PYTHONPATH": str(tiny_build(tmp_path_factory.getbasetemp()) / "out"),
    }


class Bench:
    """The binding, the library and the mock's controls, inside a scenario's process."""

    def __init__(self):
        import _binding

        self.binding = _binding
        self.library = _binding.Library(str(Path(_binding.__file__).with_name("libgemmsmith_cuda.so")))

    @property
    def driver(self):
        return ctypes.CDLL("libcuda.so.1")

    def events(self, kind):
        take = self.driver.mock_take_events
        take.restype = ctypes.c_char_p
        return [event for event in map(json.loads, take().splitlines()) if event.pop("event") == kind]

    def launch(self, name="alpha", device=0, **changes):
        kernel = self.library.kernel(name, "sm_90a", device, 0)
        shape = {"kernel": kernel, "grid": (1, 1, 1), "threads": 32, "cluster": 1, "shared_bytes": 0}
        rest = {"dependent": False, "params": bytes(384), "pointer_offsets": [], "maps": []}
        return self.binding.Launch(**shape | rest | changes)

    def program(self, device=0, **changes):
        return self.library.program(device, [self.launch(device=device, **changes)])

    def tensor_map(self, **changes):
        shape = {"dims": [64], "strides": [], "box": [16], "element_bytes": 1, "swizzle": 0, "l2_promotion": 0}
        return self.binding.TensorMap(**{"field_offset": 0, "address": slot(1)} | shape | changes)


def slot(index, offset=0):
    return (index << 48) + offset


@scenario
def manifest_needs_no_driver(bench):
    assert [instance["name"] for instance in json.loads(bench.library.manifest())["instances"]] == ["alpha", "beta"]
    assert "libcuda" not in Path("/proc/self/maps").read_text()


@scenario
def launches_keep_their_order_and_configuration(bench):
    first = {"grid": (6, 5, 4), "threads": 384, "cluster": 2, "shared_bytes": 200_000, "dependent": True}
    bench.library.program(0, [bench.launch("beta", **first), bench.launch("alpha")])(2**63 + 5)
    common = {"device": 0, "green": False, "stream": 2**63 + 5, "params": [0] * 384}
    second = {"grid": [1, 1, 1], "threads": 32, "cluster": None, "shared_bytes": 0, "dependent": False}
    assert bench.events("launch") == [
        {"kernel": "beta", **first, "grid": [6, 5, 4], **common},
        {"kernel": "alpha", **second, **common},
    ]


@scenario
def addresses_are_resolved_anew_for_each_run(bench):
    params = struct.pack("6Q", slot(1), slot(2, 2**40), slot(24, -16), 0, 0x7F00_0000_1000, slot(1))
    program = bench.program(params=params, pointer_offsets=[0, 8, 16, 24, 32])
    for base in (0x7000_0000_0000, 0x1000):
        program(0, *(base * i for i in range(1, 25)))
        (launch,) = bench.events("launch")
        fields = struct.unpack_from("6Q", bytes(launch["params"]))
        assert fields == (base, 2 * base + 2**40, 24 * base - 16, 0, 0x7F00_0000_1000, slot(1))


@scenario
def tensor_maps_are_encoded_in_place(bench):
    def encode(**changes):
        tensor_map = bench.tensor_map(field_offset=128, **changes)
        bench.program(params=b"\xaa" * 384, maps=[tensor_map])(0, 0x1000, 0x9000)
        params = bytes(bench.events("launch")[0]["params"])
        assert params[:128] == params[256:] == b"\xaa" * 128
        return list(struct.unpack_from("10Q8I", params, 128))

    dims, strides, box = [2**32, 7, 6, 5, 4], [16, 16, 2**36, 32], [64, 4, 3, 2, 1]
    assert encode(address=slot(2, -32), dims=dims, strides=strides, box=box)[:15] == [0x8FE0, *dims, *strides, *box]
    # The last three fields are values of cuda.h's enumerations.
    assert [encode(element_bytes=size)[15] for size in (1, 2, 4)] == [0, 1, 7]  # uint8, uint16, float32
    assert [encode(swizzle=size)[16] for size in (0, 32, 64, 128)] == [0, 1, 2, 3]
    assert [encode(l2_promotion=size)[17] for size in (0, 64, 128, 256)] == [0, 1, 2, 3]


@scenario
def device_1_runs_while_device_0_is_current(bench):
    bench.driver.mock_set_device(0)
    bench.program(device=1, maps=[bench.tensor_map()], shared_bytes=100_000)(0, 0x1000)
    assert [launch["device"] for launch in bench.events("launch")] == [1]
    assert bench.driver.mock_current_device() == 0
    assert bench.driver.mock_capture_mode() == 0


@scenario
def a_green_context_stays_current_on_its_own_device(bench):
    bench.driver.mock_set_green_context(0)
    for device in (0, 1, 0):
        bench.program(device=device, shared_bytes=100_000)(0)
    assert [(each["device"], each["green"]) for each in bench.events("launch")] == [(0, True), (1, False), (0, True)]


@scenario
def a_driver_of_an_older_major_release_is_named(bench):
    major, minor = re.search(r"(\d+)\.(\d+)", json.loads(bench.library.manifest())["compiler"]).groups()
    older = int(major) - 1
    bench.driver.mock_set_version(1000 * older + 80)
    message = rf"compiled with CUDA {major}\.{minor}, .* only CUDA {older}\.8\. .* GEMMSMITH_CUDA={older}\.8"
    with pytest.raises(RuntimeError, match=message):
        bench.program()
    bench.driver.mock_set_version(1000 * int(major))
    bench.program()(0)
    assert len(bench.events("launch")) == 1


@scenario
def the_binding_counts_its_references(bench):
    """A miscount of a class or of None would end the process only after many calls."""
    binding, dims, program = bench.binding, [64], bench.program()
    watched = [None, dims, bench.library, binding.TensorMap, binding.Launch, binding.Program]

    def counts():
        for _ in range(500):
            program(0)
            bench.program(maps=[bench.tensor_map(dims=dims)])
            with contextlib.suppress(ValueError):
                bench.tensor_map(dims=dims, box=[-1])
        gc.collect()
        return [sys.getrefcount(each) for each in watched]

    assert counts() == pytest.approx(counts(), abs=10)


@scenario
def shared_memory_limits_are_per_device_and_only_rise(bench):
    for device, size in [(0, 100_000), (1, 100_000), (0, 60_000), (0, 100_000), (1, 200_000)]:
        bench.library.kernel("alpha", "sm_90a", device, size)
    limits = [(event["device"], event["bytes"]) for event in bench.events("limit")]
    assert limits == [(0, 100_000), (1, 100_000), (1, 200_000)]


@scenario
def new_threads_load_once_and_share_a_program(bench):
    def run(pointer):
        program(pointer, pointer, 0x1000)
        return bench.driver.mock_current_device()

    with ThreadPoolExecutor(8) as pool:
        handles = set(pool.map(lambda i: bench.library.kernel("alpha", "sm_90a", i % 2, 0), range(64)))
        assert len(handles) == 2
        assert sorted(event["device"] for event in bench.events("load")) == [0, 1]
        maps = [bench.tensor_map(field_offset=128, address=slot(2))]
        program = bench.program(params=struct.pack("Q248x", slot(1)), pointer_offsets=[0], maps=maps)
        assert set(pool.map(run, range(200))) == {-1}
    seen = sorted((launch["stream"], launch["params"][0]) for launch in bench.events("launch"))
    assert seen == [(i, i) for i in range(200)]


@scenario
def resident_clusters_follow_the_shape(bench):
    kernel = bench.library.kernel("alpha", "sm_90a", 1, 0)
    shapes = [(1024, 0, 1), (128, 200_000, 2), (128, 200_000, 16)]
    assert [bench.library.resident_clusters(kernel, 1, *shape) for shape in shapes] == [264, 66, 8]


@scenario
def a_program_outlives_its_library(bench):
    program = bench.program()
    del bench.library
    gc.collect()
    program(0)
    assert len(bench.events("launch")) == 1


@scenario
def driver_errors_name_the_call_and_the_kernel(bench):
    bench.driver.mock_set_device(1)
    failures = {
        "cuDeviceGet failed for beta: CUDA_ERROR_INVALID_DEVICE": lambda: bench.library.kernel("beta", "sm_90a", 2, 0),
        "cuKernelSetAttribute failed for alpha: CUDA_ERROR_INVALID_VALUE": lambda: bench.program(shared_bytes=2**20),
        "cuLaunchKernelEx failed for alpha: CUDA_ERROR_INVALID_VALUE": lambda: bench.program(threads=2048)(0),
        "cuLaunchKernelEx failed for alpha: error 912": lambda: bench.program(cluster=2)(0),
        "cuTensorMapEncodeTiled failed for alpha": lambda: bench.program(maps=[bench.tensor_map()])(0, 0x1001),
    }
    for message, call in failures.items():
        with pytest.raises(RuntimeError, match=message):
            call()
        assert (bench.driver.mock_current_device(), bench.driver.mock_capture_mode()) == (1, 0)


@scenario
def wrong_arguments_are_refused_before_any_launch(bench):
    program = bench.library.program(0, [bench.launch(), bench.launch(maps=[bench.tensor_map(address=slot(3))])])
    refusals = [
        (ValueError, "needs 3 pointers, got 2", lambda: program(0, 16, 32)),
        (TypeError, "up to 24 pointers", lambda: program(0, *[16] * 25)),
        (TypeError, "takes a stream", lambda: program()),
        (TypeError, "by position", lambda: program(0, 16, 32, 48, stream=0)),
        (TypeError, "integer", lambda: program(0, 16, None, 48)),
        (ValueError, "no kernel gamma for sm_90a", lambda: bench.library.kernel("gamma", "sm_90a", 0, 0)),
        (ValueError, "no kernel alpha for sm_80", lambda: bench.library.kernel("alpha", "sm_80", 0, 0)),
        (ValueError, "not the handle of a kernel on device 1", lambda: bench.library.program(1, [bench.launch()])),
        (ValueError, "99 is not the handle", lambda: bench.program(kernel=99)),
        (ValueError, "from 0 to 4294967295, got 4294967296", lambda: bench.launch(threads=2**32)),
        (ValueError, "got -1", lambda: bench.launch(grid=(1, -1, 1))),
        (ValueError, "3 sizes, got 2", lambda: bench.launch(grid=(1, 1))),
        (TypeError, "float", lambda: bench.launch(threads=32.0)),
        (TypeError, "expected a .*TensorMap", lambda: bench.launch(maps=[bench.launch()])),
        (TypeError, "cannot create", lambda: bench.binding.Program()),
        (ValueError, "cluster must be at least 1", lambda: bench.program(cluster=0)),
        (ValueError, "at most 2048 bytes", lambda: bench.program(params=bytes(2049))),
        (ValueError, "a pointer .* got offset 384", lambda: bench.program(pointer_offsets=[384])),
        (ValueError, "map .* got offset 320", lambda: bench.program(maps=[bench.tensor_map(field_offset=320)])),
        (ValueError, "map .* got offset 8", lambda: bench.program(maps=[bench.tensor_map(field_offset=8)])),
        (ValueError, "slot 25", lambda: bench.program(maps=[bench.tensor_map(address=slot(25))])),
        (ValueError, "swizzle .* got 16", lambda: bench.program(maps=[bench.tensor_map(swizzle=16)])),
        (ValueError, "6 dims", lambda: bench.tensor_map(dims=[1] * 6, strides=[16] * 5, box=[1] * 6)),
        (ValueError, "1 strides", lambda: bench.tensor_map(strides=[16])),
        (RuntimeError, "cannot load the kernel library", lambda: bench.binding.Library(__file__)),
        (RuntimeError, "not a gemmsmith kernel library", lambda: bench.binding.Library("libcuda.so.1")),
    ]
    for error, message, call in refusals:
        with pytest.raises(error, match=message):
            call()
    assert bench.events("launch") == []


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_launcher(name, environment):
    result = subprocess.run([sys.executable, __file__, name], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    SCENARIOS[sys.argv[1]](Bench())

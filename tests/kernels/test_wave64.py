"""The emulation itself, against outside witnesses: Triton for the lanes of MFMA, and torch for the number formats."""

import ctypes
import functools
import operator
import struct

import pytest
import torch
from support import BF16, E4M3, E5M2, F16, assert_exact, integers

from native import wave64

# What Triton 3.9 gives as the linear layouts of AMDMFMALayout, versions 2 to 4, for a 16 x 16 x K instruction: the
# (row, column) that each bit of a register's index adds, and then each bit of the lane's.
A = {
    16: ([(0, 1), (0, 2)], [(1, 0), (2, 0), (4, 0), (8, 0), (0, 4), (0, 8)]),
    32: ([(0, 1), (0, 2), (0, 4)], [(1, 0), (2, 0), (4, 0), (8, 0), (0, 8), (0, 16)]),
    64: ([(0, 1), (0, 2), (0, 4), (0, 8)], [(1, 0), (2, 0), (4, 0), (8, 0), (0, 16), (0, 32)]),
}
B = {
    16: ([(1, 0), (2, 0)], [(0, 1), (0, 2), (0, 4), (0, 8), (4, 0), (8, 0)]),
    32: ([(1, 0), (2, 0), (4, 0)], [(0, 1), (0, 2), (0, 4), (0, 8), (8, 0), (16, 0)]),
    64: ([(1, 0), (2, 0), (4, 0), (8, 0)], [(0, 1), (0, 2), (0, 4), (0, 8), (16, 0), (32, 0)]),
}
D = ([(1, 0), (2, 0)], [(0, 1), (0, 2), (0, 4), (0, 8), (4, 0), (8, 0)])


def registers(matrix, layout):
    """The matrix as [lane][register]."""
    bases = [*layout[0], *layout[1]]
    rows, cols = (
        [
            functools.reduce(operator.xor, (b[dim] * (i >> bit & 1) for bit, b in enumerate(bases)))
            for i in range(matrix.numel())
        ]
        for dim in (0, 1)
    )
    return matrix[rows, cols].view(64, -1)


@functools.cache
def probes(folder, arch):
    return wave64.compile_for_host(wave64.HERE / "probe.cpp", arch, folder / f"probe.{arch}.so")


@pytest.fixture
def launch(emulate):
    runtime = wave64.runtime(emulate.keywords["folder"])

    def run(arch, name, *tensors):
        params = ctypes.create_string_buffer(struct.pack(f"{len(tensors)}P", *(t.data_ptr() for t in tensors)), 2048)
        kernel, arguments = (
            getattr(probes(emulate.keywords["folder"], arch), name),
            ctypes.pointer(ctypes.pointer(params)),
        )
        return runtime.hipModuleLaunchKernel(kernel, 1, 1, 1, 64, 1, 1, 0, None, arguments, None)

    return run


FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


@pytest.mark.parametrize(
    ("arch", "name", "k", "types"),
    [
        ("gfx942", "16x16x16f16", 16, (F16, F16)),
        ("gfx942", "16x16x16bf16_1k", 16, (BF16, BF16)),
        ("gfx942", "16x16x32_fp8_fp8", 32, (FNUZ[0], FNUZ[0])),
        ("gfx942", "16x16x32_fp8_bf8", 32, FNUZ),
        ("gfx950", "16x16x32_f16", 32, (F16, F16)),
        ("gfx950", "16x16x32_bf16", 32, (BF16, BF16)),
        ("gfx950", "16x16x32_fp8_fp8", 32, (E4M3, E4M3)),
        ("gfx950", "16x16x32_fp8_bf8", 32, (E4M3, E5M2)),
    ],
)
def test_mfma_has_the_lanes_that_triton_gives_it(launch, arch, name, k, types):
    a, b, c = (integers(shape, torch.float32, "cpu")[0] for shape in ((16, k), (k, 16), (16, 16)))
    d = registers(c, D)
    assert launch(arch, f"mfma_f32_{name}", registers(a, A[k]).to(types[0]), registers(b, B[k]).to(types[1]), d) == 0
    assert_exact(d, registers(a @ b + c, D))


@pytest.mark.parametrize(
    ("arch", "name", "k"), [("gfx90a", "16x16x16i8", 16), ("gfx942", "16x16x32_i8", 32), ("gfx950", "16x16x64_i8", 64)]
)
def test_the_int8_mfma_has_those_lanes_and_exact_sums(launch, arch, name, k):
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((16, k), (k, 16)))
    c = torch.randint(-(2**30), 2**30, (16, 16), dtype=torch.int32)
    d = registers(c, D)
    assert launch(arch, f"mfma_i32_{name}", registers(a, A[k]), registers(b, B[k]), d) == 0
    assert torch.equal(d, registers(a.int() @ b.int() + c, D))


def test_a_collective_of_half_a_wave_fails_the_launch(launch):
    assert launch("gfx942", "only_half_the_wave") != 0

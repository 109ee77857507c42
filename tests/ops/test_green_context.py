"""A green context holds its kernels to a part of the GPU, also on its default stream."""

import contextlib

import pytest
import torch
from support import BF16, assert_same_bits, operand

import gemmsmith as gs

pytestmark = pytest.mark.gpu
SMS = 16


@pytest.fixture
def green():
    contexts = pytest.importorskip("torch.cuda.green_contexts", reason="this torch has no green contexts")
    if not contexts.SUPPORTED or torch.version.hip or not torch.cuda.is_available():
        pytest.skip("needs green contexts")
    context = contexts.GreenContext.create(num_sms=SMS, device_id=torch.cuda.current_device())

    @contextlib.contextmanager
    def current():
        context.set_context()
        try:
            yield
        finally:
            context.pop_context()

    return current


def least_millis(call):
    times = []
    for _ in range(10):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return min(times)


@pytest.mark.parametrize("shape", [(2, 512, 2048), (128, 256, 8192), (1100, 1032, 256)], ids=str)
def test_the_result_is_the_same(green, shape):
    m, n, k = shape
    x, w = (operand((rows, k), BF16, "cuda")[0] for rows in (m, n))
    with green():
        inside = gs.gemm(x, w)
    assert_same_bits(inside, gs.gemm(x, w))


def test_kernels_keep_to_its_sms(green):
    x = operand((4096, 4096), BF16, "cuda")[0]
    whole = least_millis(lambda: gs.gemm(x, x))
    with green():
        part = least_millis(lambda: gs.gemm(x, x))
    assert part / whole > 0.4 * torch.cuda.get_device_properties(x.device).multi_processor_count / SMS

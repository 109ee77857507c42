"""The rules that every operator keeps: graphs, streams, threads, devices, memory and repeatable bits."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from packed_support import int8_operand, packed, plain
from support import (
    BF16,
    E4M3,
    F32,
    assert_same_bits,
    block_scales,
    capture,
    counts,
    expected_gemm,
    expected_grouped,
    expected_quantized,
    expected_wgrad,
    operand,
    poison,
    relative_error,
    require_caching_allocator,
)

import gemmsmith as gs

gpu = pytest.mark.gpu


def random_sizes(groups, rows, device):
    """Sizes with an empty group, which leave some rows over."""
    sizes = [random.randint(1, rows // (groups - 1)) for _ in range(groups)]
    sizes[random.randrange(groups)] = 0
    return counts(sizes, device)


def quantize(device):
    x, scale_ub = operand((70, 1024), BF16, device)[0], torch.rand(1, device=device) + 2
    return partial(gs.quantize_rowwise, x=x, scale_ub=scale_ub, valid_rows=counts([random.randint(1, 69)], device))


def gemm(m, n, k, device):
    (x, x_scale), (w, w_scale) = operand((m, k), E4M3, device), operand((n, k), E4M3, device)
    return partial(gs.gemm, x=x, w=w, x_scale=x_scale, w_scale=w_scale, bias=torch.randn(n, device=device))


def linear(m, device):
    x, (w, w_scale) = operand((m, 1024), BF16, device)[0], operand((512, 1024), E4M3, device)
    return partial(gs.linear, x=x, w=w, w_scale=w_scale)


def grouped(rows, device, name="group_sizes"):
    (x, x_scale), (w, w_scale) = operand((*rows, 512), E4M3, device), operand((5, 264, 512), E4M3, device)
    sizes = random_sizes(5, rows[-1], device)
    grouping = {name: sizes if name == "group_sizes" else sizes.cumsum(0)}
    return partial(gs.grouped_gemm, x=x, w=w, x_scale=x_scale, w_scale=w_scale, **grouping)


def in_format(format, m, device, groups=()):
    """A dense or stacked product in int8, with block scales, or with packed weights."""
    x_shape, w_shape = (m, 640), (*groups, 264, 640)
    if format == "integers":
        (x, x_scale), (w, w_scale) = int8_operand(x_shape, device), int8_operand(w_shape, device)
        given = {"x": x, "w": w, "x_scale": x_scale, "w_scale": w_scale}
    elif format == "blocks":
        x, w = operand(x_shape, E4M3, device)[0], operand(w_shape, E4M3, device)[0]
        given = {"x": x, "w": w, "x_scale": block_scales(x, 1), "w_scale": block_scales(w, 128)}
    else:
        w = packed(w_shape, format, BF16, device, None if format == "int8" else 64)
        given = {"x": operand(x_shape, BF16, device)[0], "w": w}
    if groups:
        return partial(gs.grouped_gemm, **given, group_sizes=random_sizes(*groups, m, device))
    return partial(gs.gemm, **given)


def dgrad(device):
    dy, w = operand((600, 512), BF16, device)[0], operand((5, 512, 264), BF16, device)[0]
    return partial(gs.grouped_gemm, x=dy, w=w.mT, group_sizes=random_sizes(5, 600, device))


def wgrad(device):
    dy, x = (operand((600, width), BF16, device)[0] for width in (136, 264))
    return partial(gs.grouped_gemm_wgrad, dy=dy, x=x, group_sizes=random_sizes(5, 600, device))


# Each makes a call with new random values and counts, of the same shapes and strides.
CALLS = {
    "quantize": quantize,
    "gemm-decode": partial(gemm, 2, 512, 2048),
    "gemm-split-k": partial(gemm, 128, 256, 8192),
    "gemm-prefill": partial(gemm, 1100, 1032, 256),
    "linear-decode": partial(linear, 2),
    "linear-prefill": partial(linear, 300),
    "grouped-decode": partial(grouped, (12,)),
    "grouped-sizes": partial(grouped, (600,)),
    "grouped-ends": partial(grouped, (600,), name="group_ends"),
    "grouped-padded": partial(grouped, (5, 300)),
    "dgrad": dgrad,
    "wgrad": wgrad,
}
for format in ("integers", "blocks", "int4", "int8", "fp8"):
    name = format if format in ("integers", "blocks") else f"packed-{format}"
    CALLS |= {f"{name}-{m}": partial(in_format, format, m) for m in (2, 48)}
    CALLS[f"{name}-grouped"] = partial(in_format, format, 300, groups=(5,))


@pytest.fixture(params=CALLS)
def make(request):
    return CALLS[request.param]


def values(argument):
    return argument.dequantize() if isinstance(argument, gs.PackedWeight) else argument


def overwrite(argument, new):
    if isinstance(argument, gs.PackedWeight):
        argument.load_state_dict(new.state_dict())
        argument.expected = new.expected
    else:
        argument.copy_(new)


def tensors(result):
    return tuple(result) if isinstance(result, tuple) else (result,)


def assert_same_results(actual, expected):
    for pair in zip(tensors(actual), tensors(expected), strict=True):
        assert_same_bits(*pair)


def assert_right(result, call):
    given = {name: plain(each) for name, each in call.keywords.items()}
    if call.func is gs.quantize_rowwise:
        valid = int(given["valid_rows"])
        for actual, expected in zip(result, expected_quantized(given["x"], scale_ub=given["scale_ub"]), strict=True):
            assert_same_bits(actual[:valid], expected[:valid])
            assert not actual[valid:].float().any()
    elif call.func is gs.grouped_gemm:
        assert relative_error(result, expected_grouped(**given)[0]) < 0.005
    elif call.func is gs.grouped_gemm_wgrad:
        assert relative_error(result, expected_wgrad(**given)) < 0.003
    else:
        assert relative_error(result, expected_gemm(**given)) < (0.035 if call.func is gs.linear else 0.005)


def test_same_input_same_bits(device, make):
    call = make(device)
    inputs = {name: values(tensor).clone() for name, tensor in call.keywords.items()}
    first = call()
    assert_right(first, call)
    for _ in range(4):
        assert_same_results(call(), first)
    for name, tensor in inputs.items():
        assert_same_bits(values(call.keywords[name]), tensor)


def test_first_call_from_a_new_thread(device, make):
    call = make(device)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(call).result(timeout=60)
    assert_right(result, call)


@gpu
def test_a_graph_follows_new_values_weights_and_counts(make):
    call = make("cuda")
    graph, result = capture(call)
    for _ in range(3):
        for name, tensor in make("cuda").keywords.items():
            overwrite(call.keywords[name], tensor)
        for tensor in tensors(result):
            poison(tensor)
        graph.replay()
        assert_right(result, call)
        assert_same_results(result, call())


@gpu
def test_a_graph_outlives_larger_eager_calls(make):
    call = make("cuda")
    graph, result = capture(call)
    for larger in (gemm(256, 512, 16384, "cuda"), linear(4096, "cuda"), grouped((8192,), "cuda")):
        larger()
    graph.replay()
    assert_right(result, call)


@gpu
def test_each_call_sees_the_result_of_the_one_before():
    """Kernels that start early must still wait for their inputs; in a graph no launch gap hides it."""
    w, w_scale = operand((1024, 1024), E4M3, "cuda")
    w_scale /= 32

    def chain(x, between):
        for _ in range(3):
            x = between(gs.linear(x, w, w_scale))
            q, scale = gs.quantize_rowwise(x)
            x = between(gs.gemm(between(q), w, scale, w_scale))
        return x

    for m in (1, 48, 700):
        x = operand((m, 1024), BF16, "cuda")[0]
        graph, result = capture(partial(chain, x, lambda tensor: tensor))
        for _ in range(2):
            x.normal_()
            graph.replay()
            assert_same_bits(result, chain(x, torch.clone))


@gpu
def test_two_streams_share_no_scratch(make):
    calls = [make("cuda"), make("cuda")]
    expected, streams, results = [call() for call in calls], [torch.cuda.Stream() for _ in calls], [[], []]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(5_000_000)  # work queues up behind this, so that the streams really overlap
    for _ in range(6):
        for call, stream, kept in zip(calls, streams, results, strict=True):
            with torch.cuda.stream(stream):
                kept.append(call())
    torch.cuda.synchronize()
    for kept, answer in zip(results, expected, strict=True):
        for result in kept:
            assert_same_results(result, answer)


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current(make):
    for device in ("cuda:0", "cuda:1"):
        call = make(device)
        result = call()
        assert torch.cuda.current_device() == 0
        assert {tensor.device for tensor in tensors(result)} == {torch.device(device)}
        assert_right(result, call)


@gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_host_sync(make):
    call = make("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_right(result, call)


@gpu
def test_a_cpu_tensor_among_gpu_tensors_is_refused(make):
    call = make("cuda")
    call()
    for name, tensor in list(call.keywords.items())[1:]:
        if name != "scale_ub":
            with pytest.raises(ValueError, match=rf"\b{name}\b"):
                call(**{name: copy.deepcopy(tensor).cpu()})


@gpu
@pytest.mark.parametrize("name", [each for each in CALLS if not each.startswith("linear")])
def test_only_the_result_is_allocated(name):
    require_caching_allocator()

    def requested():
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"]

    call = CALLS[name]("cuda")
    start = requested()
    result = call()
    call(out=result)
    assert requested() - start == sum(tensor.nbytes for tensor in tensors(result))


@gpu
def test_gpu_tensors_never_fall_back_to_pytorch(make):
    called = set()

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            called.add(func.__name__.strip("_"))
            return func(*args, **kwargs or {})

    call = make("cuda")
    with Recorder():
        call()
    assert not called & {"matmul", "mm", "bmm", "addmm", "linear", "einsum", "scaled_mm", "grouped_mm", "amax", "cpu"}


@gpu
@pytest.mark.parametrize("name", ["gemm", "grouped_gemm", "grouped_gemm_wgrad"])
def test_max_sms_is_honoured(name):
    """One SM needs over 2 ms for this product and a whole card under 0.1 ms. A busy card only adds time."""
    x, sizes = operand((2048, 2048), BF16, "cuda")[0], {"group_sizes": counts([2048], "cuda")}
    w, keywords = (x[None] if name == "grouped_gemm" else x), ({} if name == "gemm" else sizes)
    call = partial(getattr(gs, name), x, w, **keywords, out_dtype=F32, max_sms=1)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    call()
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 0.7

"""torch's scaled and grouped products against float64, and against torch itself where it has them."""

import itertools

import pytest
import torch
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    FAST,
    assert_exact,
    assert_refused,
    assert_same_bits,
    counts,
    expected_gemm,
    integer_bias,
    integers,
    label,
    operand,
    relative_error,
    require_torchs_grouped_mm,
)

from gemmsmith.compat.torch import grouped_mm, scaled_grouped_mm, scaled_mm

ENDS = [32, 32, 112, 128]
FORMS = ["split M", "split N", "split K", "batched"]
PAIRS = [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)]


def dense_problem(device, dtypes=(E4M3, E4M3), rowwise=True, make=integers, shape=(48, 80, 64)):
    m, n, k = shape
    (a, scale_a), (b, scale_b) = make((m, k), dtypes[0], device), make((n, k), dtypes[1], device)
    scales = (scale_a[:, None], scale_b[None]) if rowwise else (scale_a[0].clone(), scale_b[:1].clone())
    return a, b.T, *scales


@pytest.mark.parametrize("out_dtype", [None, BF16, F16, F32, E4M3], ids=label)
@pytest.mark.parametrize("rowwise", [False, True])
@pytest.mark.parametrize("dtypes", PAIRS, ids=str)
def test_scaled_mm(device, dtypes, rowwise, out_dtype):
    a, b, scale_a, scale_b = arguments = dense_problem(device, dtypes, rowwise, shape=(7, 15, 33))
    bias, dtype = integer_bias((15,), device, BF16), out_dtype or a.dtype
    answer = expected_gemm(a, b.T, scale_a, scale_b.flatten(), bias)
    if dtype.itemsize == 1:
        answer = (32 * answer).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    arguments += (bias, torch.tensor([32.0], device=device), out_dtype)
    found = scaled_mm(*arguments)
    assert found.is_contiguous()
    assert_same_bits(found, answer.float().to(dtype))
    out = torch.zeros_like(found)
    assert scaled_mm(*arguments, out=out) is out
    assert_same_bits(out, found)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    ("dtypes", "rowwise", "out_dtype"),
    [
        *((pair, False, BF16) for pair in PAIRS),
        (PAIRS[0], True, BF16),
        *((PAIRS[0], False, t) for t in (F16, F32, None)),
    ],
    ids=str,
)
def test_scaled_mm_is_torchs(device, dtypes, rowwise, out_dtype, fast):
    if rowwise and device == "cpu" and torch.__version__ < "2.13":
        pytest.skip("this torch has rowwise scales only on GPUs")
    bias = integer_bias((80,), device, out_dtype) if out_dtype in (BF16, F16) else None
    keywords = {"bias": bias, "out_dtype": out_dtype, "use_fast_accum": fast}
    arguments = dense_problem(device, dtypes, rowwise)
    ours, theirs = scaled_mm(*arguments, **keywords), torch._scaled_mm(*arguments, **keywords)
    assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
    assert torch.equal(ours.float(), theirs.float())
    if out_dtype:
        arguments = dense_problem(device, dtypes, rowwise, operand, (200, 80, 1024))
        assert relative_error(scaled_mm(*arguments, **keywords), torch._scaled_mm(*arguments, **keywords)) < FAST


def test_scaled_mm_in_blocks(device):
    (a, _), (b, _) = integers((48, 512), E4M3, device), integers((256, 512), E4M3, device)
    scale_a, scale_b = (integers((*shape, 1), F32, device)[1] for shape in ((4, 48), (2, 4)))
    whole_a, whole_b = scale_a.T.repeat_interleave(128, 1), scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    found = scaled_mm(a, b.T, scale_a.T, scale_b.T, out_dtype=F32)
    assert_exact(found, expected_gemm(a.float() * whole_a, b.float() * whole_b))


def grouped_problem(form, dtype, device, make=integers, ends=ENDS):
    """input, mat2, their scales and offs."""
    groups = len(ends)
    left, right = {
        "split M": ((128, 64), (groups, 48, 64)),
        "split N": ((groups, 48, 64), (128, 64)),
        "split K": ((48, 128), (80, 128)),
        "batched": ((groups, 48, 64), (groups, 80, 64)),
    }[form]
    (a, scale_a), (b, scale_b) = make(left, dtype, device), make(right, dtype, device)
    if form == "split K":
        scale_a, scale_b = (make((groups * len(each), 1), dtype, device)[1] for each in (a, b))
    return a, b.mT, scale_a, scale_b, None if form == "batched" else counts(ends, device)


def expected_groups(form, a, b, scale_a, scale_b, offs):
    a, b = a.double(), b.double()
    spans = [] if offs is None else [slice(*span) for span in itertools.pairwise([0, *offs.tolist()])]
    if form == "split K":
        products = torch.stack([a[:, span] @ b[span] for span in spans])
        return products * scale_a.view(len(spans), -1, 1) * scale_b.view(len(spans), 1, -1)
    a, b = a * scale_a[..., None], b * scale_b[..., None, :]
    if form == "batched":
        return a @ b
    answer = a.new_zeros(a.shape[-2], b.shape[-1])
    for group, span in enumerate(spans):
        if form == "split M":
            answer[span] = a[span] @ b[group]
        else:
            answer[:, span] = a[group] @ b[:, span]
    return answer


@pytest.mark.parametrize("ends", [ENDS, [5, 5, 77]], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_grouped_products(device, form, ends):
    a, b, scale_a, scale_b, offs = arguments = grouped_problem(form, E4M3, device, ends=ends)
    found = scaled_grouped_mm(*arguments)
    assert found.dtype == BF16 and found.is_contiguous()
    assert_exact(found, expected_groups(form, *arguments))
    answer = expected_groups(form, a, b, torch.ones_like(scale_a), torch.ones_like(scale_b), offs)
    for dtype, out_dtype in ((BF16, None), (F16, F32)):
        found = grouped_mm(a.to(dtype), b.to(dtype), offs, out_dtype=out_dtype)
        assert found.dtype == (out_dtype or dtype) and found.is_contiguous()
        assert_exact(found, answer)


@pytest.mark.parametrize("form", FORMS)
def test_grouped_mm_and_its_gradients_are_torchs(device, form):
    require_torchs_grouped_mm(device)
    a, b, _, _, offs = grouped_problem(form, BF16, device, ends=[32, 48, 112, 128])
    leaves = a.requires_grad_(), b.requires_grad_()
    ours, theirs = grouped_mm(a, b, offs), torch._grouped_mm(a, b, offs)
    assert_same_bits(ours.detach(), theirs.detach())
    upstream = integers(ours.shape, BF16, device)[0]
    for found, expected in zip(*(torch.autograd.grad(y, leaves, upstream) for y in (ours, theirs)), strict=True):
        assert_exact(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_scaled_grouped_mm_is_torchs(form, fast):
    for make, limit in ((integers, 1e-12), (operand, FAST)):
        arguments, keywords = grouped_problem(form, E4M3, "cuda", make, [32, 48, 112, 128]), {"use_fast_accum": fast}
        ours, theirs = scaled_grouped_mm(*arguments, **keywords), torch._scaled_grouped_mm(*arguments, **keywords)
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, theirs) < limit


@pytest.mark.slow
def test_all_forms_compile_into_one_graph(device):
    def everything(dense, grouped):
        results = [scaled_mm(*each, out_dtype=dtype) for each in dense for dtype in (None, BF16)]
        results += [scaled_grouped_mm(*each) for each in grouped]
        return results + [grouped_mm(a.to(BF16), b.to(BF16), offs) for a, b, _, _, offs in grouped]

    problems = [dense_problem(device, pair) for pair in PAIRS], [grouped_problem(form, E4M3, device) for form in FORMS]
    found = torch.compile(everything, backend="aot_eager", fullgraph=True)(*problems)
    for ours, eager in zip(found, everything(*problems), strict=True):
        assert_same_bits(ours, eager)


def test_wrong_arguments():
    names = ("input", "mat2", "scale_a", "scale_b", "offs")
    for dtypes in PAIRS:
        dense = dict(zip(names, dense_problem("cpu", dtypes), strict=False))
        assert_refused(scaled_mm, dense, {"input": lambda a: a["input"][None]}, ValueError, "input")
        assert_refused(scaled_mm, dense, {"scale_b": None}, TypeError, "scale_b")
        assert_refused(scaled_mm, dense, {"bias": torch.ones(1)}, ValueError, "bias")
        assert_refused(scaled_mm, dense, {"scale_result": torch.ones(2)}, ValueError, "scale_result")
        assert_refused(scaled_mm, dense, {"out_dtype": torch.int8}, TypeError, "out_dtype")
        assert_refused(scaled_mm, dense, {"out": torch.ones(2, 48, 80).to(E4M3)}, ValueError, "out")
    for form in FORMS:
        grouped = dict(zip(names, grouped_problem(form, E4M3, "cpu"), strict=True))
        offs = counts(ENDS, "cpu") if form == "batched" else None
        assert_refused(scaled_grouped_mm, grouped, {"offs": offs}, ValueError, "offs")
        assert_refused(scaled_grouped_mm, grouped, {"bias": torch.ones(48)}, ValueError, "bias")
        assert_refused(scaled_grouped_mm, grouped, {"scale_a": torch.ones(5)}, ValueError, "scale_a|x_scale|w_scale")
        assert_refused(scaled_grouped_mm, grouped, {"input": lambda a: a["input"][..., :8]}, ValueError, "K")


def test_grouped_block_scales_are_refused():
    a, b = torch.ones(4, 256).to(torch.float8_e4m3fn), torch.ones(1, 256, 256).to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="scale_b"):
        scaled_grouped_mm(a, b, torch.ones(4, 2), torch.ones(1, 2, 2), torch.tensor([4], dtype=torch.int32))

"""Seeded random calls of every operator against float64: any format, shape, strides and counts."""

import random

import pytest
import torch
from random_calls import PRODUCTS, STAGES, draw
from support import VIEWS, assert_exact, guarded, poison, untouched

import gemmsmith as gs
from gemmsmith.compat.torch import grouped_mm

DRAWS = dict.fromkeys(PRODUCTS, 48) | dict.fromkeys(STAGES, 12)
every_kind = pytest.mark.parametrize("kind", DRAWS, ids=lambda kind: kind.__name__)
FILLER = 3  # of the rows of `out` that must stay as they are


def contiguous(tensor):
    return guarded(tensor.shape, tensor.dtype, tensor.device)[0].copy_(tensor)


def negated(tensor):
    """A view with torch's negative bit, such as `z.conj().imag` is."""
    return torch._neg_view(contiguous(-tensor)) if tensor.itemsize > 1 else contiguous(tensor)


def outermost_last(tensor):
    return contiguous(tensor.movedim(0, -1)).movedim(-1, 0)


def any_layout(tensor):
    """Mostly the plain one, or few calls would be read in place."""
    if random.random() < 0.7:
        return contiguous(tensor)
    return random.choice([*VIEWS.values(), negated, outermost_last])(contiguous(tensor))


def assert_right(result, answer, unused):
    assert result.dtype == answer.dtype
    values, result = answer.values.double(), result.cpu().float().double()
    if answer.used is not None:
        assert (result[~answer.used] == unused).all()
        values, result = values[answer.used], result[answer.used]
    if not answer.limit:
        return assert_exact(result, values.to(answer.dtype).float().double())
    # A result of few elements may be small by chance, so it is held to what 256 elements of size 1 would allow.
    assert result.shape == values.shape and (result - values).norm() <= answer.limit * max(values.norm(), 16)
    assert not values.numel() or (result - values).abs().max() <= 4 * answer.limit * max(values.abs().max(), 1)


def assert_only_it_was_written(out):
    poison(torch._neg_view(out) if out.is_neg() else out)
    assert untouched(out.new_empty(0, dtype=torch.int8).set_(out.untyped_storage()))


def check(call, device, layout=any_layout):
    def placed(value):
        if isinstance(value, gs.PackedWeight):
            return value.to(device)
        return layout(value.to(device)) if isinstance(value, torch.Tensor) else value

    arguments, outs = {name: placed(value) for name, value in call.arguments.items()}, []
    if call.takes_out and random.random() < 0.5:
        outs = [placed(torch.full(each.values.shape, FILLER).to(each.dtype)) for each in call.answers]
        arguments["out"] = tuple(outs) if outs[1:] else outs[0]
    with gs.configure(batch_invariant=random.random() < 0.15):
        results = call.operator(**arguments)
    results = [each for each in results if each is not None] if isinstance(results, tuple) else [results]
    for result, answer in zip(results, call.answers, strict=True):
        assert_right(result, answer, FILLER if outs else 0)
    for out, result in zip(outs, results, strict=False):
        assert out is result
        assert_only_it_was_written(out)


def described(value):
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, torch.Tensor) else value


@pytest.mark.slow
@every_kind
def test_any_call_equals_float64(device, kind):
    for seed in range(DRAWS[kind]):
        call = draw(kind, seed)
        try:
            check(call, device)
        except Exception as error:
            error.add_note(f"seed {seed}: { {name: described(value) for name, value in call.arguments.items()} }")
            raise


@every_kind
def test_a_wrong_element_is_noticed(kind):
    call = next(each for seed in range(99) if (each := draw(kind, seed)).answers[0].values.abs().sum() > 9)
    values = call.answers[0].values.clone(memory_format=torch.contiguous_format)
    values.view(-1)[(values != 0).flatten().nonzero()[0]] += values.abs().max()
    with pytest.raises(AssertionError):
        check(call._replace(answers=[call.answers[0]._replace(values=values, used=None), *call.answers[1:]]), "cpu")


@every_kind
def test_views_with_the_negative_bit_are_read_and_written_by_their_values(device, kind):
    for seed in range(2):
        check(draw(kind, seed), device, contiguous)  # whose plan must not serve the next call
        check(draw(kind, seed), device, negated)


def test_the_imaginary_part_of_a_conjugate(device):
    x = torch.randn(9, 64, dtype=torch.complex64, device=device).conj().imag
    assert x.is_neg()
    for actual, expected in zip(gs.quantize_rowwise(x), gs.quantize_rowwise(x.resolve_neg()), strict=True):
        assert_exact(actual.float(), expected.float())


IRREGULAR = {
    "coo": lambda: torch.eye(2).to_sparse(),
    "csr": lambda: torch.eye(2).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(2, 2)]),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(2, 2)], layout=torch.jagged),
    "with a gradient": lambda: torch.eye(2).to_sparse().requires_grad_(),
}


@pytest.mark.filterwarnings("ignore:.*(beta|prototype) sta")
@every_kind
def test_sparse_and_nested_tensors_are_refused_by_name(kind):
    call = draw(kind, 0)
    names = [name for name, value in call.arguments.items() if isinstance(value, torch.Tensor)]
    for name in names:
        for make in IRREGULAR.values():
            with pytest.raises(TypeError, match=rf"^{name} must be a dense tensor"):
                call.operator(**call.arguments | {name: make()})


@pytest.mark.filterwarnings("ignore:.*(beta|prototype) sta")
@pytest.mark.parametrize("make", IRREGULAR.values(), ids=IRREGULAR)
def test_what_wraps_an_operator_refuses_them_too(make):
    w = torch.ones(1, 2, 2)
    for function in (
        lambda tensor: gs.PackedWeight.quantize(tensor, "int4"),
        lambda tensor: gs.fp8.convert(w.to(torch.float8_e4m3fn), tensor),
        lambda tensor: gs.Experts(tensor, w),
        lambda tensor: grouped_mm(tensor, w),
    ):
        with pytest.raises(TypeError, match="must be a dense tensor"):
            function(make())

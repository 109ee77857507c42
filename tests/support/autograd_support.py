"""Compares gradients with torch's own, taken through float64 formulas."""

import torch
from support import (
    BF16,
    relative_error,
)

PRODUCT_ERROR = 0.004  # two roundings to bfloat16, each of 0.0017
LAYER_ERROR = 0.01  # up to eight of them, some magnified by the activation's slope


def normal(*shape, device, dtype=BF16):
    return torch.randn(shape, device=device).to(dtype)


def gradients(function, tensors, upstream):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    result = function(**leaves)
    found = torch.autograd.grad(result, list(leaves.values()), upstream.to(result.dtype), materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def check_gradients(function, formula, tensors, limit):
    """Both take `tensors` by name. Returns the function's gradients."""
    with torch.no_grad():
        upstream = torch.randn_like(function(**tensors))
    found = gradients(function, tensors, upstream)
    expected = gradients(formula, {name: tensor.double() for name, tensor in tensors.items()}, upstream)
    for name, tensor in tensors.items():
        assert found[name].dtype == tensor.dtype
        assert relative_error(found[name], expected[name]) < limit, name
    return found

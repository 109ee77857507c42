"""The kernel between an expert's two backward products: templates/hidden_gradient."""

from typing import NamedTuple

from .._core.device import Device
from .._core.instance import Instance
from .._core.plan import Launch
from .._core.view import View, ceil_div
from .._core.vocabulary import Activation
from .params import Struct, counts, run_time_activation, typed_matrix, vector
from .rows import PACK, is_aligned


class HiddenGradient(Instance, family="hidden_gradient"):
    aligned: bool


class Matrices(NamedTuple):
    """Under the names of the kernel's parameters. Each is [rows, width], or None to leave it out."""

    preactivation: View
    d_hidden: View | None
    d_preactivation: View | None
    weighted_hidden: View | None


def fields(
    device: Device,
    matrices: Matrices,
    weights: View | None,
    valid_rows: View | None,
    d_weights: View | None,
    activation: Activation,
    gated: bool,
    interleaved: bool,
) -> Struct:
    """The struct HiddenGradientParams."""
    rows, width = matrices.preactivation.shape
    return {
        **{name: view and typed_matrix(view) for name, view in matrices._asdict().items()},
        "weights": vector(weights and weights.with_leading()),
        "valid": counts(valid_rows),
        "d_weights": d_weights and d_weights.address,
        "rows": rows,
        "inner": width // 2 if gated else width,
        "gated": gated,
        "interleaved": interleaved,
        **run_time_activation(activation, device),
    }


def differentiate(
    device: Device,
    matrices: Matrices,
    weights: View | None,
    valid_rows: View | None,
    d_weights: View | None,
    *,
    activation: Activation,
    gated: bool,
    interleaved: bool,
) -> Launch:
    """For at least one row. `d_weights` is contiguous."""
    rows, width = matrices.preactivation.shape
    inner = width // 2 if gated else width
    aligned = inner % PACK == 0 and is_aligned(*filter(None, matrices))
    (instance,) = device.built(HiddenGradient, lambda each: each.aligned == aligned, "an expert's backward pass")
    params = fields(device, matrices, weights, valid_rows, d_weights, activation, gated, interleaved)
    blocks = min(ceil_div(rows, instance.threads // device.warp), device.max_blocks)
    return Launch(instance, (blocks, 1, 1), instance.threads, 0, params)

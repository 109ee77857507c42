"""A first look: Llama 70B's layers, as one of eight GPUs holds them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .._ops.gemm import gemm
from .._ops.quantize import quantize_rowwise
from .explain import explain
from .timing import capture, cold_copies, race, spacer

LAYERS = {"qkv": (1280, 8192), "attention out": (8192, 1024), "gate and up": (7168, 8192), "down": (8192, 3584)}
TOKENS = (1, 16, 128, 2048)
TOLERANCE = 0.005


def _operand(rows: int, k: int, device: str) -> tuple[Tensor, Tensor]:
    return quantize_rowwise(torch.randn(rows, k, dtype=torch.bfloat16, device=device))


def _error(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> float:
    answer = (x.double() * x_scale[:, None]) @ (w.double() * w_scale[:, None]).T
    return float((gemm(x, w, x_scale, w_scale) - answer).norm() / answer.norm())


def _micros(multipliers: Sequence[Callable[[Tensor], Tensor]], weights: list[Tensor]) -> list[float]:
    graphs = {}
    for multiply in multipliers:
        multiply(weights[0])
        graphs[multiply] = capture([partial(multiply, w) for w in weights], len(weights), spacer())
    return list(race(graphs, len(weights), spacer()).values())


def _torch_gemm(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    return torch._scaled_mm(x, w.T, x_scale[:, None], w_scale[None], out_dtype=torch.bfloat16, use_fast_accum=True)


def run() -> bool:
    """Prints the table, and returns whether every error is within the tolerance."""
    torch.manual_seed(0)
    on_gpu, errors = torch.cuda.is_available(), []
    print(f"FP8 rowwise GEMM for Llama 70B (TP8) on {torch.cuda.get_device_name() if on_gpu else 'an H100'}\n")
    measures = "   error   ours µs  torch µs" if on_gpu else ""
    print(f"{'layer':14}{'M':>5}{'N':>6}{'K':>6}{measures}  instance")
    for name, (n, k) in LAYERS.items():
        if on_gpu:
            w, w_scale = _operand(n, k, "cuda")
            weights = [w.clone() for _ in range(cold_copies(w.nbytes))]
        for m in TOKENS:
            if on_gpu:
                x, x_scale = _operand(m, k, "cuda")
                errors.append(_error(x, w, x_scale, w_scale))
                rivals = [partial(each, x, x_scale=x_scale, w_scale=w_scale) for each in (gemm, _torch_gemm)]
                ours, theirs = _micros(rivals, weights)
                measures = f"{errors[-1]:8.4f}{ours:10.1f}{theirs:10.1f}"
            print(f"{name:14}{m:5}{n:6}{k:6}{measures}  {explain(m, n, k).instance}")
    if not on_gpu:
        (x, x_scale), (w, w_scale) = _operand(16, 512, "cpu"), _operand(256, 512, "cpu")
        errors.append(_error(x, w, x_scale, w_scale))
        print("\nThere is no GPU here, so no kernel ran; those are the choices for an H100.")
        print(f"On the CPU reference, 16 x 256 x 512 has a relative error of {errors[0]:.4f} against float64.")
    return all(error < TOLERANCE for error in errors)

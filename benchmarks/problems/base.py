"""What a problem is, and the random operands that all families share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import torch

FP8 = torch.float8_e4m3fn
BF16 = torch.bfloat16
BLOCK = 128

Inputs = TypeVar("Inputs")
Form = TypeVar("Form")
Answer = torch.Tensor | tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Problem(Generic[Inputs]):
    name: str
    shape: dict[str, int]
    inputs: Sequence[Inputs]  # timed in turn; the first is also checked
    solve: Callable[[Inputs], Answer]  # in float32
    flops: float
    bytes: float  # when each input is read once and each output written once
    dtype: torch.dtype  # of the products, which sets the peak rate
    tolerance: float = 1e-2
    hard_inputs: Sequence[Inputs] = ()  # checked, but not timed


@dataclass(frozen=True, eq=False)
class Shared:
    """Weights that serve several problems, and that each contender first brings into a form of its own."""

    _forms: dict[Any, Any] = field(default_factory=dict, init=False)

    def prepared(self, prepare: Callable[[Self], Form]) -> Form:
        """`prepare(self)`, made once for all row counts."""
        if prepare not in self._forms:
            self._forms[prepare] = prepare(self)
        return self._forms[prepare]  # type: ignore[no-any-return]


def normal(*shape: int, device: str, std: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, dtype=BF16, device=device).normal_(std=std)


def operand(*shape: int, dtype: torch.dtype, device: str, std: float = 1.0) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Normal values with a scale for each row if they are FP8. Real bits matter: zeros draw less power."""
    return (
        fp8_operand(*shape, device=device, std=std) if dtype == FP8 else (normal(*shape, device=device, std=std), None)
    )


def fp8_operand(*shape: int, device: str, std: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
    values, largest = normal(*shape, device=device, std=std), torch.finfo(FP8).max
    scale = values.abs().amax(-1).float() / largest
    return values.div_(scale[..., None]).clamp_(-largest, largest).to(FP8), scale


def int8_operand(*shape: int, device: str, std: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
    values = normal(*shape, device=device, std=std)
    scale = values.abs().amax(-1).float() / 127
    return values.div_(scale[..., None]).round_().clamp_(-127, 127).to(torch.int8), scale


def block_operand(*shape: int, rows: int, device: str, std: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 values with a scale for each block of `rows` x 128. The shape must be whole blocks."""
    values, scale = fp8_operand(*shape, device=device, std=std)
    return values, torch.rand(*shape[:-2], shape[-2] // rows, shape[-1] // BLOCK, device=device).add_(
        0.5
    ) * scale.mean()


def widen(values: torch.Tensor, scale: torch.Tensor | None, index: int | slice = slice(None)) -> torch.Tensor:
    """`values[index]`, dequantized to float32."""
    wide = values[index].float()
    if scale is not None and scale.dim() == values.dim():
        return wide * scale[index].repeat_interleave(values.shape[-2] // scale.shape[-2], -2).repeat_interleave(
            BLOCK, -1
        )
    return wide if scale is None else wide * scale[index][..., None]


def routing(tokens: int, experts: int, top_k: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """int32 ids and their weights. Some experts are a little more popular than others, as in trained models."""
    popularity = 0.3 * torch.randn(experts, device=device)
    logits, ids = (torch.randn(tokens, experts, device=device) + popularity).topk(top_k)
    return ids.int(), logits.softmax(-1)


def count_ids(ids: torch.Tensor, experts: int) -> torch.Tensor:
    """torch.bincount, without its wait for the GPU."""
    flat = ids.flatten().long()
    return flat.new_zeros(experts).scatter_add_(0, flat, torch.ones_like(flat))


def mean_active(sizes: list[torch.Tensor]) -> float:
    """How many experts an average call reads."""
    return int(torch.stack(sizes).count_nonzero()) / len(sizes)

"""Each rank holds some of the experts, and tokens travel to them."""

from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from .. import moe
from .._core import checks
from .._core.public import public
from .._core.sharding import share
from .._formats.packed_weight import PackedWeight
from .._ops.moe.module import Experts
from ._collectives import Exchange, Group
from ._shards import place, rebuilt, sizes

MAX_EXPERTS = 2**24 - 1  # ids travel as float32


@public("gemmsmith.distributed", formerly="distributed._expert_parallel")
class ExpertParallel(torch.nn.Module):
    """Called like `Experts`, with this rank's own tokens and with ids that count over all ranks' experts.

    A token goes once to each rank that holds any of its experts, and one row comes back from each.

    Args:
        experts: this rank's part of the layer, cut as by `torch.tensor_split(weights, ranks)[rank]`.
        num_experts: how many there are on all ranks.
        group: the ranks; all of them by default.
        max_tokens: the most tokens that any rank brings. With it every message is padded to that many rows, so the
            host never waits for the device and a call can be captured in a CUDA graph.
    """

    def __init__(
        self, experts: Experts, num_experts: int, group: Group = None, *, max_tokens: int | None = None
    ) -> None:
        super().__init__()
        count, rank, ranks = sizes(experts)[0], *place(group)
        checks.whole("num_experts", num_experts, 1)
        if num_experts > MAX_EXPERTS:
            raise ValueError(f"num_experts must be at most {MAX_EXPERTS}, not {num_experts}")
        if max_tokens is not None:
            checks.whole("max_tokens", max_tokens, 1)
        _check_unmapped(experts)
        own = share(num_experts, rank, ranks)
        if count != own.stop - own.start:
            raise ValueError(
                f"experts must hold {own.stop - own.start} of the {num_experts} experts, from {own.start} on, "
                f"on rank {rank} of {ranks}, but it holds {count}"
            )
        self.experts, self.num_experts, self.group, self.max_tokens = experts, num_experts, group, max_tokens
        self._ranks, self._first = ranks, own.start

    @classmethod
    def shard(cls, experts: Experts, group: Group = None, *, max_tokens: int | None = None) -> Self:
        """Copies this rank's part out of a whole layer."""
        count = sizes(experts)[0]
        _check_unmapped(experts)
        own = share(count, *place(group))

        def cut(name: str, tensor: Tensor | PackedWeight) -> Tensor | PackedWeight:
            if isinstance(tensor, PackedWeight):
                return tensor._experts(own)
            return tensor if name.endswith("scale") and tensor.numel() == 1 else tensor[own]

        return cls(rebuilt(experts, cut), count, group, max_tokens=max_tokens)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, *, valid_tokens: Tensor | None = None) -> Tensor:
        """Every rank must call this, with no tokens if it has none, and in training must run the backward pass."""
        self._check(x, ids, weights, valid_tokens)
        if x.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        ranks = torch.arange(self._ranks, device=ids.device)
        exists = (ids >= 0) & (ids < self.num_experts)
        if valid_tokens is not None:
            exists = exists & (torch.arange(x.shape[0], device=x.device)[:, None] < valid_tokens.reshape(()))
        wanted = (self._owners(ids).where(exists, -1)[..., None] == ranks).any(1)  # [tokens, ranks]
        # Ids count from 1 on the way, so that a row of zeros is a token for no expert.
        routing = torch.cat((weights.float(), (ids + 1).where(exists, 0).float()), 1)

        if self.max_tokens is None:
            pairs = moe.sort_pairs(ranks.where(wanted, -1), self._ranks)
            sent, received = self._counts(pairs.sizes, x, weights)
            tokens, positions = pairs.tokens[: sum(sent)], pairs.positions
        else:
            sent = received = [self.max_tokens] * self._ranks
            slots = torch.arange(self.max_tokens, device=x.device)
            tokens = slots.repeat(self._ranks)
            positions = (ranks * self.max_tokens + slots[: x.shape[0], None]).where(wanted, -1)

        rows, routing = Exchange.apply(self.group, sent, received, moe.gather(x, tokens), moe.gather(routing, tokens))
        top_k = ids.shape[1]
        rows = self.experts(rows, routing[:, top_k:].int() - (self._first + 1), routing[:, :top_k])
        return moe.combine(Exchange.apply(self.group, received, sent, rows)[0], positions)

    def _check(self, x: Tensor, ids: Tensor, weights: Tensor, valid_tokens: Tensor | None) -> None:
        for name, value, dtypes in (
            ("x", x, checks.FLOATS),
            ("ids", ids, checks.INTEGERS),
            ("weights", weights, checks.FLOATS),
        ):
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
            checks.dtype_in(name, value.dtype, dtypes)
        hidden = sizes(self.experts)[1]
        if ids.dim() != 2 or x.shape != (ids.shape[0], hidden) or weights.shape != ids.shape:
            raise ValueError(
                f"x must be [T, {hidden}] and ids and weights [T, k], "
                f"not {list(x.shape)}, {list(ids.shape)} and {list(weights.shape)}"
            )
        if valid_tokens is not None:
            if not isinstance(valid_tokens, Tensor) or valid_tokens.numel() != 1:
                raise ValueError(f"valid_tokens must be a tensor of one element, not {valid_tokens!r}")
            checks.dtype_in("valid_tokens", valid_tokens.dtype, checks.INTEGERS)
        if self.max_tokens is not None and x.shape[0] > self.max_tokens:
            raise ValueError(f"x has {x.shape[0]} tokens, but max_tokens is {self.max_tokens}")

    def _owners(self, ids: Tensor) -> Tensor:
        each, extra = divmod(self.num_experts, self._ranks)
        return torch.where(ids < extra * (each + 1), ids // (each + 1), (ids - extra) // max(each, 1))

    def _counts(self, counts: Tensor, x: Tensor, weights: Tensor) -> tuple[list[int], list[int]]:
        """The rows to and from each rank. What the ranks must agree on goes along, because a difference would hang."""
        trains = torch.is_grad_enabled()
        terms = {
            "top-k": weights.shape[1],
            "whether x is bfloat16": x.dtype == torch.bfloat16,
            "whether x requires a gradient": trains and x.requires_grad,
            "whether weights requires a gradient": trains and weights.requires_grad,
            "whether the experts require a gradient": trains and any(p.requires_grad for p in self.parameters()),
        }
        both = torch.tensor([0, *terms.values()], dtype=torch.int32).repeat(2, self._ranks, 1)
        both = both.to(counts.device, non_blocking=True)
        both[0, :, 0] = counts
        dist.all_to_all_single(both[1], both[0], group=self.group)
        (sent, *_), (received, *theirs) = both.mT.tolist()
        for term, values in zip(terms, theirs, strict=True):
            if len(set(values)) > 1:
                raise ValueError(f"all ranks must agree on {term}, but they have {values}")
        return sent, received

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, ranks={self._ranks}, max_tokens={self.max_tokens}"


def _check_unmapped(experts: Experts) -> None:
    if experts.expert_map is not None or experts.first_expert:
        raise ValueError(
            "experts must have no expert_map or first_expert, because its rank decides which ids it serves"
        )

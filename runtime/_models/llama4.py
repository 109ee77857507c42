"""Llama 4 sends every token through every expert and has no plug-in point, so its block gets another forward."""

from types import MethodType
from typing import Any

from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from .._core.public import public
from . import experts_forward


@public("gemmsmith.transformers", formerly="_models.llama4")
class RoutedLlama4Experts(Llama4TextExperts):
    def forward(self, hidden_states: Tensor, ids: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        return experts_forward.forward(self, hidden_states, ids, weights)


@public("gemmsmith.transformers", formerly="_models.llama4")
class RoutedLlama4Moe(Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        # The scores of the others are zero, so this is the router's own choice, even among ties.
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def route(block: Any) -> None:
    """Changes classes only, so that parameters, their names and hooks all stay."""
    for module, kind in ((block, RoutedLlama4Moe), (block.experts, RoutedLlama4Experts)):
        if isinstance(module, kind.__base__):  # type: ignore[arg-type]
            module.__class__ = kind
            if hasattr(module, "_old_forward"):  # where accelerate's device hook keeps the method
                module._old_forward = MethodType(kind.forward, module)

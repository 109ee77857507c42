"""The kernel that picks each token's experts: templates/route."""

from typing import Any

from .._core.device import Device
from .._core.instance import Instance
from .._core.plan import Launch
from .._core.view import View, ceil_div
from .params import typed_matrix, vector


class Route(Instance, family="route"):
    experts: int  # the most that it takes


def fields(device: Device, experts: int, ids: View, weights: View, method: str) -> dict[str, Any]:
    return {
        "ids": typed_matrix(ids),
        "weights": typed_matrix(weights),
        "tokens": ids.shape[0],
        "experts": experts,
        "top_k": ids.shape[1],
        "method": device.manifest.enumerator("Method", method),
    }


def route(device: Device, logits: View, ids: View, weights: View, method: str, params: dict[str, Any]) -> Launch:
    """`params` adds the method's options, the valid count and zero_rest."""
    tokens, experts = logits.shape
    instance = min(
        device.built(Route, lambda each: each.experts >= experts, f"{experts} experts"),
        key=lambda each: each.experts,
    )
    warps = min(instance.threads // device.warp, ceil_div(tokens, device.sms))
    blocks = min(ceil_div(tokens, warps), device.max_blocks)
    if params.get("valid") and not params.get("zero_rest"):
        blocks = min(blocks, device.sms * 8)
    params = {"logits": vector(logits), **fields(device, experts, ids, weights, method), **params}
    return Launch(instance, (blocks, 1, 1), warps * device.warp, 0, params, waits_first=True)

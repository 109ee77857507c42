"""A small call of every operator, for the tests that hold all of them to one rule."""

import torch
from moe_support import expert_weights, routed_tokens
from packed_support import I8, int8_operand, packed
from support import BF16, E4M3, E5M2, F32, assert_same_bits, counts, operand
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import gemmsmith as gs
from gemmsmith import moe


def calls(device):
    """Each operator with its tensors and its other arguments. Those named "trained" have every gradient."""
    x, ids, weights = routed_tokens(12, 32, 4, 2, device)
    (q, scale), (w8, w_scale) = operand((12, 32), E4M3, device), operand((3, 16, 32), E4M3, device)
    w, bias = w8.to(BF16), torch.randn(3, 16, device=device)
    sizes, valid, index = counts([5, 0, 4], device), counts([9], device), ids[:, 0].long()
    routed, integers = {"x": x, "ids": ids, "weights": weights}, int8_operand((16, 32), device)
    gate_up, down = packed((3, 16, 32), "int4", BF16, device, 32), packed((3, 32, 8), "fp8", BF16, device)
    return {
        "packed gemm": (gs.gemm, {"x": x, "bias": bias[0]}, {"w": packed((16, 32), "int8", BF16, device)}),
        "packed stacked": (gs.grouped_gemm, {"x": x, "group_sizes": sizes}, {"w": gate_up}),
        "packed layer": (moe.experts, routed, {"gate_up": gate_up, "down": down}),
        "packed fp4": (gs.gemm, {"x": x}, {"w": packed((16, 32), "nvfp4", BF16, device)}),
        "quantize int8": (gs.quantize_rowwise, {"x": x}, {"dtype": I8}),
        "gemm int8": (gs.gemm, {"x": integers[0], "w": integers[0], "w_scale": integers[1]}, {}),
        "quantize": (gs.quantize_rowwise, {"x": x.view(3, 4, 32)}, {"dtype": E5M2, "scale_ub": 2.0}),
        "quantize blocks": (gs.quantize_blockwise, {"x": x.view(3, 4, 32)}, {"block": (128, 128)}),
        "gemm": (gs.gemm, {"x": q, "w": w8[0], "x_scale": scale, "w_scale": w_scale[0]}, {"out_dtype": F32}),
        "gemm trained": (gs.gemm, {"x": x.view(3, 4, 32), "w": w[0], "bias": bias[0]}, {}),
        "linear": (gs.linear, {"x": x, "w": w8[0], "w_scale": w_scale[0], "input_scale": scale[:1]}, {}),
        "padded": (gs.grouped_gemm, {"x": q.view(3, 4, 32), "w": w8, "w_scale": w_scale, "group_sizes": sizes}, {}),
        "stacked trained": (gs.grouped_gemm, {"x": x, "w": w, "bias": bias, "group_sizes": sizes}, {}),
        "wgrad trained": (gs.grouped_gemm_wgrad, {"dy": x[:, :16].clone(), "x": x, "group_ends": sizes}, {}),
        "route trained": (gs.route, {"logits": x.float(), "valid_tokens": valid}, {"top_k": 2, "method": "sigmoid"}),
        "router trained": (moe.route_tokens, {"x": x, "router_weight": w[0], "logit_bias": bias[0]}, {"top_k": 2}),
        "layer of codes": (
            moe.experts,
            routed | expert_weights(4, 32, 16, device, fp8=True) | {"x": q, "x_scale": scale},
            {"out_dtype": F32},
        ),
        "layer": (moe.experts, routed | expert_weights(4, 32, 16, device, fp8=True), {"activation": "gelu"}),
        "layer trained": (moe.experts, routed | expert_weights(4, 32, 16, device, biases=True), {}),
        "sort": (moe.sort_pairs, {"ids": ids}, {"experts": 3, "first_expert": 1}),
        "sort trained": (moe.sort_pairs, {"ids": ids, "weights": weights, "valid_tokens": valid}, {"experts": 4}),
        "gather": (moe.gather, {"x": x, "index": index}, {"out_dtype": E4M3}),
        "gather trained": (moe.gather, {"x": x, "index": index, "scale": scale, "valid_rows": valid}, {}),
        "activate": (moe.activate, {"gate": x, "scale_ub": scale[:1]}, {"out_dtype": E4M3}),
        "activate trained": (moe.activate, {"gate": x, "up": x.flip(0)}, {}),
        "combine trained": (moe.combine, {"y": x, "positions": ids, "weights": weights}, {}),
        "scatter_add": (moe.scatter_add, {"y": x, "index": index, "out": x.flip(0)}, {}),
    }


CASES = list(calls("cpu"))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "gemmsmith":
            self.calls.append((op, args, kwargs or {}))
        return op(*args, **kwargs or {})


def blank(results):
    return tree_map_only(torch.Tensor, torch.zeros_like, results)


def assert_same_results(actual, expected):
    assert type(actual) is type(expected)
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if wanted is not None:
            assert_same_bits(found.detach(), wanted.detach())

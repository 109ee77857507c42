"""Compares a loaded model with one that holds a library's dequantized weights."""

import re

import torch
from model_support import FP8_LOGITS, logits, token_errors
from support import E4M3, dequantize

import gemmsmith as gs

WEIGHT_ONLY_LOGITS = 0.02  # only roundings to 16 bits differ


def _values(model):
    """Every tensor, with the quantized ones dequantized, and the names of those."""
    state, quantized = model.state_dict(), {}
    for name, module in model.named_modules():
        if isinstance(module, gs.PackedWeight):
            order = state.get(name.removesuffix("weight") + "input_order")
            quantized[name] = module.dequantize() if order is None else module.dequantize()[:, order.argsort()]
    for name, tensor in state.items():
        if tensor.dtype in (E4M3, torch.int8) and f"{name}_scale" in state:
            quantized[name] = dequantize(tensor, state[f"{name}_scale"]).float()
    return state | quantized, quantized.keys()


def assert_same_model(ours, theirs, limit=FP8_LOGITS, exact=True):
    """Returns how many weights are quantized. Inexact ones may be one rounding of their row's largest away."""
    values, quantized = _values(ours)
    for name, expected in theirs.state_dict().items():
        key = name if name in values else re.sub(r"(gate_)?(up|down)_proj(_bias)?$", r"\1\2\3", name)
        actual = values[key].cpu()
        if key in quantized and actual.dim() == 3 and theirs.config.model_type in ("gpt_oss", "llama4_text"):
            actual = actual.mT
        if exact or key not in quantized:
            assert torch.equal(actual.to(expected.dtype), expected), name
        else:
            bound = torch.finfo(expected.dtype).eps * expected.float().abs().amax(-1, keepdim=True)
            assert ((actual - expected.float()).abs() <= bound).all(), name
    assert token_errors(logits(ours), logits(theirs)).median() < limit
    return len(quantized)

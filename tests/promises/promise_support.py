"""What the writer of the samples and their tests share. It uses only the public API, as private names may move."""

import argparse
import contextlib
import functools
import importlib
import inspect
import io
import logging
import pickletools
import runpy
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import torch
from support import BF16, E4M3, E5M2, F16, F32

import gemmsmith as gs

SAMPLES = Path(__file__).with_name("samples")
MODULES = [
    "gemmsmith",
    *(f"gemmsmith.{name}" for name in ("moe", "nn", "fp8", "distributed", "compat.fbgemm", "compat.torch")),
    "gemmsmith.transformers",
]
SCHEMES = ["fp8", "int8", "fp8_weights", "int8_weights", "int4_weights"]
EXPERTS, HIDDEN, INNER = 3, 32, 16


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def public(module):
    """Its functions and classes, by their full names."""
    values = {f"{module}.{name}": find(f"{module}.{name}") for name in importlib.import_module(module).__all__}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


# Models


class Network(torch.nn.Module):
    """Routing is an input, so that rounding cannot change it."""

    def __init__(self):
        super().__init__()
        gate_up, down = torch.randn(EXPERTS, 2 * INNER, HIDDEN), torch.randn(EXPERTS, HIDDEN, INNER)
        self.first = torch.nn.Linear(HIDDEN, HIDDEN, dtype=BF16)
        self.experts = gs.Experts((gate_up / 4).to(BF16), (down / 4).to(BF16), activation="gelu")
        self.last = torch.nn.Linear(HIDDEN, HIDDEN, bias=False, dtype=BF16)

    def forward(self, x, ids, weights):
        return self.last(self.first(x) + self.experts(x, ids, weights))


def tiny_moe(family):
    from model_support import tiny_model

    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": 16, "num_local_experts": EXPERTS}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    return tiny_model(family, layers=1, **sizes)


@contextlib.contextmanager
def one_rank():
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


# Pickles


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def our_globals(data):
    """The modules and qualified names of gemmsmith in what `pickle` or `torch.save` wrote."""
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            data = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
    found, pushed, memo = set(), [None], {}
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "GLOBAL":
            found.add(tuple(argument.split(" ")))
        elif opcode.name == "STACK_GLOBAL":
            found.add(tuple(pushed[-2:]))
        if opcode.name == "MEMOIZE" or opcode.name.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = pushed[-1]
        elif opcode.name != "FRAME":
            pushed.append(memo[argument] if opcode.name.endswith("GET") else argument)
    return {(module, name) for module, name in found if module.partition(".")[0] == "gemmsmith"}


# Command lines


def run_command(program, *words):
    """As `python -m`, without the seconds that a new process takes to import torch."""
    with mock.patch("sys.argv", [program, *map(str, words)]), mock.patch("signal.signal"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning)
        runpy.run_module(program, run_name="__main__")


def parser_of(program):
    class Caught(BaseException):
        pass

    def catch(parser, *_, **__):
        raise Caught(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", catch):
            run_command(program)
    except Caught as caught:
        return caught.args[0]
    raise AssertionError(f"{program} does not use argparse")


def commands_of(parser):
    return next(each for each in parser._actions if isinstance(each, argparse._SubParsersAction)).choices


# The calls that were recorded, and then tuned

M, N, K, GROUPS = 16, 256, 512, 4
FORMATS = {"e4m3": E4M3, "block": E4M3, "int8": torch.int8, "bf16": BF16, "f16": F16}
PACKED = ["packed-int4", "packed-int8", "packed-fp8"]


@functools.cache
def _weights(format, *shape):
    if format in PACKED:
        return gs.PackedWeight.quantize(torch.ones(shape, dtype=BF16), format.removeprefix("packed-")), None
    w = torch.zeros(shape, dtype=FORMATS[format])
    scales = (*shape[:-2], shape[-2] // 128, shape[-1] // 128) if format == "block" else shape[:-1]
    return w, torch.ones(scales) if w.itemsize == 1 else None


def _turned(tensor):
    return tensor.mT.contiguous().mT


def _product(operator, format, dtype=None, layout="nt", **options):
    rows = (GROUPS, M) if operator == "padded" else (M,)
    x = torch.zeros(*rows, K, dtype=dtype or FORMATS.get(format, BF16))
    x_scale = torch.ones(*rows, *[K // 128] * (format == "block")) if x.itemsize == 1 else None
    w, w_scale = _weights(format, *[GROUPS] * (operator != "gemm"), N, K)
    x, w = _turned(x) if layout[0] == "t" else x, _turned(w) if layout[1] == "n" else w
    if operator == "gemm":
        return gs.gemm(x, w, x_scale, w_scale, **options)
    return gs.grouped_gemm(x, w, x_scale, w_scale, group_sizes=torch.full((GROUPS,), M // GROUPS), **options)


def _linear(format, dtype=BF16, **options):
    return gs.linear(torch.zeros(M, K, dtype=dtype), *_weights(format, N, K), **options)


def _wgrad(dtype, **options):
    dy, x, sizes = torch.zeros(M, N, dtype=dtype), torch.zeros(M, K, dtype=dtype), torch.full((GROUPS,), M // GROUPS)
    return gs.grouped_gemm_wgrad(dy, x, group_sizes=sizes, **options)


def _experts(format, tokens=2, gated=True, turned=False, **options):
    (gate_up, first), (down, second) = _weights(format, GROUPS, N * (1 + gated), K), _weights(format, GROUPS, K, N)
    gate_up, down = (_turned(each) if turned else each for each in (gate_up, down))
    x, ids = torch.zeros(tokens, K, dtype=F16 if format == "f16" else BF16), torch.arange(2).repeat(tokens, 1).int()
    return gs.moe.experts(x, ids, torch.ones(tokens, 2), gate_up, down, first, second, **options)


def _invariant():
    with gs.configure(batch_invariant=True):
        return _product("gemm", "e4m3")


_bind = functools.partial
CALLS = {
    **{f"{op} {w}": _bind(_product, op, w) for op in ("gemm", "grouped", "padded") for w in (*FORMATS, *PACKED)},
    **{f"gemm {layout}": _bind(_product, "gemm", "bf16", layout=layout) for layout in ("nn", "tn", "tt")},
    "gemm e5m2": _bind(_product, "gemm", "e4m3", E5M2),
    "gemm options": _bind(_product, "gemm", "e4m3", out_dtype=F32, fast_accum=False, max_sms=64),
    "gemm invariant": _invariant,
    "grouped options": _bind(_product, "grouped", "bf16", layout="nn", out_dtype=F16, max_sms=100),
    **{f"linear {w}": _bind(_linear, w) for w in ("e4m3", "block", "int8")},
    "linear options": _bind(_linear, "e4m3", F16, fast_accum=False),
    "wgrad bf16": _bind(_wgrad, BF16),
    "wgrad options": _bind(_wgrad, F16, out_dtype=F32, max_sms=64),
    **{f"experts {w}": _bind(_experts, w) for w in (*FORMATS, *PACKED)},
    "experts many": _bind(_experts, "e4m3", 64),
    "experts ungated": _bind(_experts, "e4m3", gated=False, activation="relu2", fast_accum=False),
    "experts interleaved": _bind(_experts, "bf16", turned=True, interleaved=True, activation="swiglu_clamped"),
    **{f"experts {name}": _bind(_experts, "bf16", activation=name) for name in ("gelu", "gelu_tanh", "relu")},
}


def logged(call):
    """The lines in which the library names its choices, and who made them."""
    lines, logger, handler = [], logging.getLogger("gemmsmith"), logging.Handler()
    handler.emit, level = lambda record: lines.append(record.getMessage()), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        call()
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return lines

"""What each rank runs for test_dtensor.py: `python dtensor_ranks.py DEVICE FOLDER`, under torchrun.

It writes each case's whole results to the folder, beside those of plain tensors, and the test compares them.
"""

import copy
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from autograd_support import normal
from launching import join_group
from moe_support import expert_weights, routed_tokens
from packed_support import packed
from support import BF16, E4M3, F32, counts
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gemmsmith as gs
from gemmsmith import moe
from gemmsmith._ops.quantize import weight_cache
from gemmsmith.compat.torch import grouped_mm

CONSTANTS = ("scale", "dy_scale", "x_scale", "w_scale", "gate_up_scale", "down_scale")


def product(device, groups=(), rows=(5, 6)):
    shapes = {"x": (*rows, 40), "w": (*groups, 27, 40), "bias": (*groups, 27)}
    return {name: normal(*shape, device=device) for name, shape in shapes.items()}


def stacked(device):
    return product(device, (4,), (30,)) | {"group_sizes": counts([9, 0, 13, 5], device)}


def padded(device):
    return product(device, (3,), (3, 10)) | {"group_sizes": counts([9, 0, 4], device)}


def quantized(device, block=False, n=256):
    x, w = normal(6, 256, device=device), normal(n, 256, device=device)
    both = (
        (gs.quantize_blockwise(x), gs.quantize_blockwise(w, block=(128, 128)))
        if block
        else map(gs.quantize_rowwise, (x, w))
    )
    (x, x_scale), (w, w_scale) = both
    return {"x": x, "w": w, "x_scale": x_scale, "w_scale": w_scale}


def frozen(device):
    w, w_scale = gs.quantize_rowwise(normal(27, 40, device=device), dtype=torch.int8)
    return product(device) | {"w": w, "w_scale": w_scale}


def layer(device, experts=5, **options):
    x, ids, weights = routed_tokens(31, 48, experts, min(experts, 2), device)
    return {"x": x, "ids": ids, "weights": weights, **expert_weights(experts, 48, 32, device, biases=True, **options)}


def torch_style(device, shapes, offs):
    tensors = dict(zip(("input", "mat2"), (normal(*shape, device=device) for shape in shapes), strict=True))
    return tensors | ({"offs": counts(offs, device)} if offs else {})


def rows(device):
    index, scale = torch.randint(9, (7,), device=device), torch.rand(7, device=device)
    return {"x": normal(9, 24, device=device), "index": index, "scale": scale}


def slots(device):
    positions, weights = torch.randint(9, (7, 2), device=device), torch.rand(7, 2, device=device)
    return {"y": normal(9, 24, device=device), "positions": positions, "weights": weights}


def single(name, *shape):
    return lambda device: {name: normal(*shape, device=device)}


def pair(first, second, *shapes):
    return lambda device: single(first, *shapes[0])(device) | single(second, *shapes[1])(device)


def wgrad_operands(device, k=24):
    return pair("dy", "x", (30, 17), (30, k))(device) | {"group_ends": counts([9, 9, 28], device)}


def wgrad_codes(device):
    tensors = {name: each.to(E4M3) if each.dim() == 2 else each for name, each in wgrad_operands(device).items()}
    return tensors | {"dy_scale": torch.rand(3, 1, 17, device=device), "x_scale": torch.rand(24, device=device)}


def whole_blocks(device):
    """Two ranks then quantize the same blocks as one."""
    return pair("x", "w", (20, 256), (256, 256))(device)


wgrad_of_whole_blocks = partial(wgrad_operands, k=256)  # because 128 columns of x share a scale


def scatter_add(x, index, scale):
    with torch.no_grad():
        return moe.scatter_add(x[:7], index, scale, out=x.clone())


interleaved, of_experts = partial(moe.experts, interleaved=True), {"gate_up": 0, "down": 0, "gate_up_bias": 0}
stacked_mm = partial(torch_style, shapes=[(32, 16), (4, 16, 24)], offs=[8, 8, 24, 32])

# The function, its tensors, the dimension that some of them are sharded along, and the first result's placement.
CASES = {
    "gemm rows": (gs.gemm, product, {"x": 1}, "S(1)"),
    "gemm columns": (gs.gemm, product, {"w": 0}, "S(2)"),
    "gemm depth": (gs.gemm, product, {"x": 2, "w": 1}, "P"),
    "gemm replicated": (gs.gemm, product, {}, "R"),
    "gemm gathers the smaller": (gs.gemm, product, {"x": 0, "w": 0}, "S(0)"),
    "fp8 rows": (gs.gemm, quantized, {"x": 0}, "S(0)"),
    "fp8 depth": (gs.gemm, quantized, {"w": 1}, "P"),
    "blocks columns": (gs.gemm, partial(quantized, block=True), {"w": 0}, "S(1)"),
    "blocks depth": (gs.gemm, partial(quantized, block=True), {"w": 1}, "P"),
    "blocks stay whole": (gs.gemm, partial(quantized, block=True, n=384), {"w_scale": 0}, "R"),
    "linear": (gs.linear, frozen, {"w": 0}, "S(2)"),
    "stacked columns": (gs.grouped_gemm, stacked, {"w": 1}, "S(1)"),
    "stacked depth": (gs.grouped_gemm, stacked, {"w": 2}, "P"),
    "stacked groups": (gs.grouped_gemm, stacked, {"w": 0, "x": 0}, "R"),
    "padded groups": (gs.grouped_gemm, padded, {"w": 0}, "S(0)"),
    "wgrad": (gs.grouped_gemm_wgrad, wgrad_operands, {"dy": 1}, "S(1)"),
    "grouped_mm columns": (grouped_mm, stacked_mm, {"mat2": 2}, "S(1)"),
    "grouped_mm depth": (grouped_mm, stacked_mm, {"input": 1, "mat2": 1}, "P"),
    "grouped_mm batch": (
        grouped_mm,
        partial(torch_style, shapes=[(4, 8, 16), (4, 16, 24)], offs=None),
        {"mat2": 0},
        "S(0)",
    ),
    "grouped_mm splits k": (
        grouped_mm,
        partial(torch_style, shapes=[(16, 32), (32, 24)], offs=[8, 32]),
        {"input": 0},
        "S(1)",
    ),
    "grouped_mm splits n": (
        grouped_mm,
        partial(torch_style, shapes=[(2, 8, 16), (16, 24)], offs=[8, 24]),
        {"input": 1},
        "S(0)",
    ),
    "experts by expert": (moe.experts, layer, of_experts, "P"),
    "experts recomputed": (partial(moe.experts, recompute=True, first_expert=1), layer, of_experts, "P"),
    "fewer experts than ranks": (moe.experts, partial(layer, experts=1), of_experts, "P"),
    "fp8 experts": (moe.experts, partial(layer, fp8=True), of_experts, "P"),
    "experts by token": (moe.experts, layer, {"x": 0}, "S(0)"),
    "experts by column": (interleaved, layer, {"gate_up": 1, "down": 2}, "P"),
    "ungated by column": (moe.experts, partial(layer, gated=False), {"gate_up": 1, "down": 2}, "P"),
    "halves stay together": (moe.experts, layer, {"gate_up": 1, "down": 2}, "R"),
    "counted tokens": (
        moe.experts,
        lambda device: layer(device) | {"valid_tokens": counts([20], device)},
        {"x": 0},
        "R",
    ),
    "in fp8 by expert": (partial(moe.experts, precision="fp8"), layer, of_experts, "P"),
    "in fp8 columns": (partial(gs.gemm, precision="fp8"), whole_blocks, {"w": 0}, "S(1)"),
    "in fp8 depth": (partial(gs.gemm, precision="fp8"), whole_blocks, {"x": 1, "w": 1}, "P"),
    "in fp8 wgrad": (partial(gs.grouped_gemm_wgrad, precision="fp8"), wgrad_of_whole_blocks, {"x": 1}, "S(2)"),
    "wgrad of fp8": (gs.grouped_gemm_wgrad, wgrad_codes, {"dy": 1}, "S(1)"),
    "route": (partial(gs.route, top_k=2), single("logits", 9, 8), {"logits": 0}, "S(0)"),
    "route_tokens": (
        partial(moe.route_tokens, top_k=2),
        pair("x", "router_weight", (9, 32), (8, 32)),
        {"x": 0},
        "S(0)",
    ),
    "sort_pairs": (partial(moe.sort_pairs, experts=5), lambda device: {"ids": layer(device)["ids"]}, {"ids": 0}, "R"),
    "gather rows": (moe.gather, rows, {"index": 0}, "S(0)"),
    "gather columns": (moe.gather, rows, {"x": 1}, "S(1)"),
    "gather quantizes": (partial(moe.gather, out_dtype=torch.int8), rows, {"x": 1}, "R"),
    "activate": (moe.activate, pair("gate", "up", (9, 24), (9, 24)), {"gate": 1}, "S(1)"),
    "combine tokens": (moe.combine, slots, {"positions": 0}, "S(0)"),
    "combine columns": (moe.combine, slots, {"y": 1}, "S(1)"),
    "scatter_add": (scatter_add, rows, {"x": 1}, "S(1)"),
    "quantize rows": (partial(gs.quantize_rowwise, dtype=torch.int8), single("x", 9, 24), {"x": 0}, "S(0)"),
    "a row stays whole": (partial(gs.quantize_rowwise, dtype=torch.int8), single("x", 9, 24), {"x": 1}, "R"),
    "quantize blocks": (lambda x: gs.quantize_blockwise(x.detach())[1], single("x", 9, 256), {"x": 1}, "S(1)"),
}
COMPILED = ["gemm depth", "experts by expert", "in fp8 by expert"]
ON_TWO_AXES = {"tokens and experts": ({"x": 0}, of_experts), "experts twice": (of_experts, of_experts)}


def spread(tensor, mesh, *dims):
    """Every rank has the whole tensor, so it cuts out its own part."""
    whole = DTensor.from_local(tensor.detach(), mesh, [Replicate()] * mesh.ndim)
    return whole.redistribute(mesh, [Replicate() if dim is None else Shard(dim) for dim in dims])


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def results_and_gradients(function, tensors):
    """Also the results as they came. Quantized tensors and their scales are constants."""
    leaves = {}
    if all(tensor.dtype.itemsize > 1 for name, tensor in tensors.items() if name == "x"):
        is_trained = lambda name, each: each.dtype in (BF16, F32) and name not in CONSTANTS  # noqa: E731
        leaves = {name: each.requires_grad_() for name, each in tensors.items() if is_trained(name, each)}
    results = [each for each in tree_leaves(function(**tensors)) if each is not None]
    found = {f"result {place}": whole(each) for place, each in enumerate(results)}
    if results[-1].requires_grad and results[0].dtype.itemsize > 1:
        last = results[-1].full_tensor() if isinstance(results[-1], DTensor) else results[-1]
        upstream = torch.randn(last.shape, generator=torch.Generator().manual_seed(1)).to(last)
        found |= zip(leaves, map(whole, torch.autograd.grad(last, list(leaves.values()), upstream)), strict=True)
    return found, results


def paired(found, expected):
    assert found.keys() == expected.keys()
    return {name: (found[name], expected[name]) for name in expected}


def compare(mesh, function, make, *shardings, compiled=False):
    tensors = make(mesh.device_type)
    sharded = {name: spread(each, mesh, *(dims.get(name) for dims in shardings)) for name, each in tensors.items()}
    run = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    found, (first, *_) = results_and_gradients(run, sharded)
    return paired(found, results_and_gradients(function, tensors)[0]), [str(each) for each in first.placements]


def packed_weights(mesh):
    x, w = normal(6, 64, device=mesh.device_type), packed((16, 64), "int4", BF16, mesh.device_type, 32)
    expected = results_and_gradients(partial(gs.linear, w=w), {"x": x})[0]
    with implicit_replication():
        implicit = results_and_gradients(partial(gs.linear, w=w), {"x": spread(x, mesh, 0)})[0]
    explicit = results_and_gradients(partial(gs.linear, w=distribute_module(w, mesh)), {"x": spread(x, mesh, 0)})[0]
    return paired(explicit, expected) | {f"implicit {name}": each for name, each in paired(implicit, expected).items()}


def module(mesh):
    """`Experts` takes DTensors as its parameters."""
    tensors = layer(mesh.device_type)
    routed = [tensors.pop(name) for name in ("x", "ids", "weights")]
    sharded = gs.Experts(**{name: torch.nn.Parameter(spread(each, mesh, 0)) for name, each in tensors.items()})
    plain = gs.Experts(**{name: torch.nn.Parameter(each) for name, each in tensors.items()})
    sharded(*(spread(each, mesh, None) for each in routed)).full_tensor().backward(routed[0])
    plain(*routed).backward(routed[0])
    return {name: (whole(each.grad), plain.get_parameter(name).grad) for name, each in sharded.named_parameters()}


def fsdp(mesh, recompute):
    """Two steps on float32 parameters, where each rank has tokens of its own."""
    tensors, rank, ranks = layer(mesh.device_type), mesh.get_local_rank(), mesh.size()
    routed = [tensors.pop(name) for name in ("x", "ids", "weights")]
    plain = gs.Experts(
        **{name: torch.nn.Parameter(each.float()) for name, each in tensors.items()}, recompute=recompute
    )
    policy = MixedPrecisionPolicy(BF16, F32, cast_forward_inputs=False)
    sharded = fully_shard(copy.deepcopy(plain), mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    for model, inputs, share in ((plain, routed, ranks), (sharded, [each[rank::ranks] for each in routed], 1)):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(mesh.device_type, BF16):
                model(*inputs).backward(inputs[0] / share)
            optimizer.step()
    return {name: (whole(each.grad), plain.get_parameter(name).grad) for name, each in sharded.named_parameters()}


def fsdp_in_fp8(mesh):
    """Three steps of two micro-batches through checkpointed layers. All ranks have the same tokens."""
    tensors = layer(mesh.device_type)
    x, ids, weights = (tensors.pop(name) for name in ("x", "ids", "weights"))

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = gs.Experts(**{name: torch.nn.Parameter(each.clone()) for name, each in tensors.items()})
            self.linear = torch.nn.Linear(48, 48, device=x.device, dtype=BF16)

        def forward(self, x):
            return checkpoint(lambda x: self.linear(self.experts(x, ids, weights)), x, use_reentrant=False)

    plain = gs.convert(torch.nn.Sequential(Block(), Block(), Block()), precision="fp8", progress=False)
    sharded = copy.deepcopy(plain)
    for part in (*sharded, sharded):
        fully_shard(part, mesh=mesh)
    for model in (sharded, plain):
        # With a power of two as the rate, a shard's update rounds as the whole tensor's does.
        optimizer, before = torch.optim.SGD(model.parameters(), 2**-9), len(weight_cache._entries)
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                model(x).backward(x)
            optimizer.step()
        assert model is plain or len(weight_cache._entries) <= before + 3, "only one block's codes may stay"
    assert (plain[0].experts.down != tensors["down"]).float().mean() > 0.1, "the steps must change the weights"
    return {name: (whole(each.grad), plain.get_parameter(name).grad) for name, each in sharded.named_parameters()}


def refusals(mesh):
    x = normal(8, 8, device=mesh.device_type)
    calls = {
        "mixed": lambda: gs.gemm(spread(x, mesh, 0), x),
        "out": lambda: gs.quantize_rowwise(
            spread(x, mesh, 0), out=tuple(spread(each, mesh, -1 % each.dim()) for each in gs.quantize_rowwise(x))
        ),
    }
    found = {}
    for name, call in calls.items():
        try:
            call()
        except (TypeError, ValueError) as error:
            found[name] = str(error)
    return found


def main(device, folder):
    rank, ranks = join_group(device, folder)
    if ranks == 4:
        mesh = init_device_mesh(device, (2, 2))
        cases = {name: partial(compare, mesh, moe.experts, layer, *dims) for name, dims in ON_TWO_AXES.items()}
    else:
        mesh = init_device_mesh(device, (ranks,))
        cases = {name: partial(compare, mesh, *case[:3]) for name, case in CASES.items()}
        cases |= {f"compiled {name}": partial(cases[name], compiled=True) for name in COMPILED}
        cases |= {each.__name__: partial(each, mesh) for each in (packed_weights, module, fsdp_in_fp8, refusals)}
        cases |= {f"fsdp {recompute}": partial(fsdp, mesh, recompute) for recompute in (False, True)}
    results = {}
    for key, case in cases.items():
        torch.manual_seed(0)
        results[key] = case()
    torch.save(results, Path(folder, f"{rank}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

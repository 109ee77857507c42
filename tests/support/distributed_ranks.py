"""What each rank runs for test_distributed.py: `python distributed_ranks.py DEVICE FOLDER`, under torchrun.

It writes each case's results to the folder, beside those of one undivided layer, and the test compares them.
"""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from launching import join_group
from moe_support import expert_weights, routed_tokens
from support import F16, block_scales, capture, counts, dequantize, expected_blocks

import gemmsmith as gs
from gemmsmith.distributed import ExpertParallel, TensorParallel

HIDDEN, MOST_TOKENS = 64, 48
LAYERS = {
    "plain": {},
    "idle rank": {"idle": True},
    "one expert": {"target": 5},
    "indivisible": {"experts": 7, "inner": 88, "biases": True},
    "fewer than ranks": {"experts": 1, "top_k": 1, "inner": 3, "biases": True},
    "bad ids and padding": {"experts": 7, "biases": True, "spoil": True},
    "gpt-oss": {"biases": True, "transposed": True, "options": {"interleaved": True, "activation": "swiglu_clamped"}},
    "llama 4": {"top_k": 1, "dtype": F16, "options": {"weight_input": True}},
    "ungated": {"gated": False, "options": {"activation": "relu2"}},
    "fp8": {"experts": 7, "fp8": True},
    "fp8 static": {"fp8": True, "static": True},
}
KINDS = {
    "expert": ExpertParallel.shard,
    "padded": partial(ExpertParallel.shard, max_tokens=MOST_TOKENS),
    "tensor": TensorParallel.shard,
}


def whole_layer(device, experts=8, inner=128, transposed=False, static=False, blocks=False, options=None, **keywords):
    tensors = expert_weights(experts, HIDDEN, inner, device, **keywords)
    if transposed:
        tensors |= {name: tensors[name].mT.contiguous().mT for name in ("gate_up", "down")}
    if blocks:
        for name in ("gate_up", "down"):
            values = dequantize(tensors[name], tensors[f"{name}_scale"])
            tensors[name], tensors[f"{name}_scale"] = expected_blocks(
                dequantize(values, block_scales(values, 128)), 128
            )
    if static:
        tensors["gate_up_scale"] = tensors["gate_up_scale"].mean(1)
        tensors["down_scale"] = tensors["down_scale"].mean()
        tensors["gate_up_input_scale"], tensors["down_input_scale"] = torch.tensor([0.02, 0.1], device=device)
    if not keywords.get("fp8"):
        tensors = {name: torch.nn.Parameter(tensor) for name, tensor in tensors.items()}
    return gs.Experts(**tensors, **options or {})


def step(layer, x, ids, weights, valid, upstream):
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    y = layer(x, ids, weights, valid_tokens=valid)
    y.backward(upstream)
    return {"y": y.detach(), "x": x.grad, "weights": weights.grad}


def compare(kind, device, group=None, top_k=3, idle=False, target=None, spoil=False, **layer):
    """Each result's name, with this rank's and the undivided layer's."""
    rank, ranks, whole = dist.get_rank(group), dist.get_world_size(group), whole_layer(device, **layer)
    experts, batches = len(whole.down), []
    for source in range(1 if kind == "tensor" else ranks):
        tokens = 0 if idle and source == (0 if kind == "tensor" else ranks - 1) else MOST_TOKENS - 5 * source
        x, ids, weights = routed_tokens(tokens, HIDDEN, experts, top_k, device, layer.get("dtype", torch.bfloat16))
        valid, upstream = None, torch.randn_like(x)
        if target is not None:
            ids.fill_(target)
        if spoil:
            ids, valid = ids.long(), counts([tokens - 9], device)
            ids[::3, 0], ids[1::3, 1], ids[2::3, 2], ids[4] = -1, experts, 2**40 + 1, -7
            x[-9:] = upstream[-9:] = weights[-9:] = weights[(ids < 0) | (ids >= experts)] = torch.nan
        batches.append((x, ids, weights, valid, upstream))

    parallel, own = KINDS[kind](whole, group), 0 if kind == "tensor" else rank
    found, expected = step(parallel, *batches[own]), [step(whole, *batch) for batch in batches][own]
    if not layer.get("fp8"):  # the undivided gradients, cut as the weights were
        for parameter in whole.parameters():
            parameter.data = parameter.grad
        expected |= KINDS[kind](whole, group).state_dict()
        found |= {name: parameter.grad for name, parameter in parallel.named_parameters()}
    return {name: (found[name], expected[name]) for name in expected}


def in_pairs(kind, device):
    group, _ = dist.new_subgroups(min(2, dist.get_world_size()))
    return compare(kind, device, group)


def from_meta(kind, device):
    """A part that is cut before it has memory, and loaded later."""
    loaded, inputs = KINDS[kind](whole_layer(device)), routed_tokens(20, HIDDEN, 8, 2, device)
    empty = KINDS[kind](whole_layer("meta")).to_empty(device=device)
    empty.load_state_dict(loaded.state_dict())
    return {"y": (empty(*inputs).detach(), loaded(*inputs).detach())}


def in_format(kind, device, scheme, inner=128):
    whole, inputs = (
        gs.convert(whole_layer(device, experts=7, inner=inner), scheme=scheme, progress=False),
        routed_tokens(20, HIDDEN, 7, 2, device),
    )
    return {"y": (KINDS[kind](whole)(*inputs), whole(*inputs))}


def compiled(kind, device):
    parallel, inputs = KINDS[kind](whole_layer(device)), routed_tokens(20, HIDDEN, 8, 2, device)
    batch = (*inputs, None, torch.randn_like(inputs[0]))
    found = step(torch.compile(parallel, backend="aot_eager", fullgraph=kind != "expert"), *batch)
    found |= {name: parameter.grad for name, parameter in parallel.named_parameters()}
    parallel.zero_grad()
    expected = step(parallel, *batch) | {name: parameter.grad for name, parameter in parallel.named_parameters()}
    return {name: (found[name], expected[name]) for name in expected}


def captured(kind, device):
    whole, (x, ids, weights) = whole_layer(device, fp8=True), routed_tokens(20, HIDDEN, 8, 2, device)
    parallel = KINDS[kind](whole)
    parallel(x, ids, weights)
    graph, y = capture(lambda: parallel(x, ids, weights))
    ids.copy_(ids.flip(0))
    graph.replay()
    return {"y": (y.clone(), whole(x, ids, weights))}


def refusals(device):
    """Each message, or None if nothing was raised."""
    whole, (x, ids, weights) = whole_layer(device, biases=True), routed_tokens(9, HIDDEN, 8, 2, device)
    layer, first = ExpertParallel.shard(whole), dist.get_rank() == 0
    calls = {
        "count": lambda: ExpertParallel(whole, 9),
        "type": lambda: TensorParallel(layer),
        "mapped": lambda: ExpertParallel.shard(gs.Experts(whole.gate_up, whole.down, first_expert=2)),
        "too many tokens": lambda: ExpertParallel.shard(whole, max_tokens=8)(x, ids, weights),
        "shape": lambda: layer(x, ids, weights[:, :1]),
        "ids": lambda: layer(x, weights, weights),
        "valid": lambda: layer(x, ids, weights, valid_tokens=3),
        "top-k": lambda: layer(x, ids[:, : 1 + first], weights[:, : 1 + first]),
        "gradient": lambda: layer(x.clone().requires_grad_(first), ids, weights),
        "bias": lambda: TensorParallel(whole),
        "blocks": lambda: TensorParallel.shard(whole_layer("cpu", inner=192, fp8=True, blocks=True)),
    }
    messages = dict.fromkeys(calls)
    for name, call in calls.items():
        try:
            call()
        except (TypeError, ValueError) as error:
            messages[name] = str(error)
    return messages


def main(device, folder):
    rank, ranks = join_group(device, folder)
    cases = {(kind, name): partial(compare, kind, **layer) for kind in KINDS for name, layer in LAYERS.items()}
    if device == "cpu":  # not every GPU takes block scales, and they are cut alike everywhere
        cases |= {
            (kind, "blocks"): partial(compare, kind, experts=3, inner=640, fp8=True, blocks=True) for kind in KINDS
        }
    cases |= {(kind, "int8"): partial(in_format, kind, scheme="int8") for kind in KINDS}
    for name in ("int4", "mxfp4", "nvfp4"):
        cases |= {(kind, name): partial(in_format, kind, scheme=f"{name}_weights", inner=640) for kind in KINDS}
    cases |= {(kind, "subgroups"): partial(in_pairs, kind) for kind in KINDS}
    cases |= {(kind, "meta"): partial(from_meta, kind) for kind in KINDS}
    if device == "cuda":
        cases |= {(kind, "captured"): partial(captured, kind) for kind in ("padded", "tensor")}
    elif ranks == 2:  # loading the compiler on four would take too long
        cases |= {(kind, "compiled"): partial(compiled, kind) for kind in KINDS}
    results = {}
    for key, case in (cases | {"refusals": refusals}).items():
        torch.manual_seed(0)
        results[key] = case(device)
    torch.save(results, Path(folder, f"{rank}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

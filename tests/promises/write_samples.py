"""Writes samples/. It must be run with the gemmsmith of commit f291e9e, the release that the samples stand for.

    git worktree add ../release f291e9e && ln -s runtime ../release/gemmsmith
    PYTHONPATH=../release:../release/tests python tests/promises/write_samples.py

Never write them again to make a test pass: users hold files like these. A later release adds samples of its own.
"""

import argparse
import copy
import gzip
import inspect
import io
import json
import pickle
import re
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path

import promise_support as shared
import pytest
import torch
import transformers
import tune_support
from moe_support import expert_weights, routed_tokens
from promise_support import CALLS, EXPERTS, HIDDEN, INNER, MODULES, SAMPLES, SCHEMES, Network, saved, tiny_moe
from support import BF16, E4M3, E5M2, F16, F32
from torch.utils._pytree import tree_map_only

import gemmsmith as gs
from gemmsmith import moe
from gemmsmith.distributed import ExpertParallel, TensorParallel
from gemmsmith.transformers import from_pretrained

COMMIT = "f291e9e"
TOKENS = 16


def write(name, data):
    (path := SAMPLES / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)
    return name


def write_json(name, sections):
    """An item a line."""
    parts = [
        f"{json.dumps(title)}: {{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in items.items())
        for title, items in sections.items()
    ]
    write(name, ("{\n" + "\n},\n".join(parts) + "\n}\n}\n").encode())


def converted(model, scheme, **options):
    return gs.convert(model, scheme=scheme, progress=False, **options)


def packed(w, format, group_size=None):
    return gs.PackedWeight.quantize(w, format, group_size=group_size, zero_points=format != "fp8")


def case(module, *inputs):
    return {"inputs": inputs, "output": module(*inputs)}


def expert_layers():
    def weights(**options):
        return expert_weights(EXPERTS, HIDDEN, INNER, "cpu", **options)

    plain, static = weights(), torch.tensor([0.02])
    trained = {name: torch.nn.Parameter(each) for name, each in weights(biases=True).items()}
    clamped = {"activation": "swiglu_clamped", "interleaved": True, "alpha": 1.2, "limit": 1.5}
    return {
        "plain": gs.Experts(**plain, first_expert=1),
        "trained": gs.Experts(**trained, **clamped, expert_map=torch.tensor([2, 0, 1], dtype=torch.int32)),
        "fp8": gs.Experts(**weights(fp8=True), weight_input=True, fast_accum=False),
        "fp8-static": gs.Experts(**weights(fp8=True), gate_up_input_scale=static, down_input_scale=2 * static),
        "packed": gs.Experts(packed(plain["gate_up"], "int4", 32), packed(plain["down"], "fp8")),
    }


def write_layers(routed):
    x, experts = routed[0], expert_layers()
    layers = {f"experts-{name}": (layer, routed) for name, layer in experts.items()}
    for scheme in SCHEMES:
        layers[f"linear-{scheme}"] = converted(torch.nn.Linear(HIDDEN, 24, dtype=BF16), scheme), (x,)
    w = torch.randn(24, HIDDEN)
    layers |= {
        "linear-fp8-static": (gs.nn.Linear(*gs.quantize_rowwise(w), input_scale=torch.tensor([0.01])), (x,)),
        "linear-fp8-bounded": (gs.nn.Linear(*gs.quantize_rowwise(w), scale_ub=1.0, fast_accum=False), (x,)),
        "linear-fp8-blocks": (gs.nn.Linear(*gs.quantize_blockwise(w, block=(128, 128))), (x,)),
    }
    for scheme in ("fp8", "int4_weights"):
        layers[f"converted-experts-{scheme}"] = converted(copy.deepcopy(experts["plain"]), scheme), routed
        dense = torch.nn.Sequential(torch.nn.Linear(HIDDEN, 24), torch.nn.ReLU(), torch.nn.Linear(24, HIDDEN))
        layers[f"converted-sequential-{scheme}"] = converted(dense, scheme), (x.float(),)
    found = {write(f"pickles/{name}.pt", saved(m)): case(m, *inputs) for name, (m, inputs) in layers.items()}
    for name in ("experts-trained", "linear-int4_weights"):  # torch cannot read FP8 tensors from a plain pickle
        found[write(f"pickles/{name}.pkl", pickle.dumps(layers[name][0]))] = found[f"pickles/{name}.pt"]
    return found


def write_distributed(routed):
    whole = gs.Experts(**expert_weights(EXPERTS, HIDDEN, INNER, "cpu"))
    with shared.one_rank():
        layers = {"expert": ExpertParallel.shard(whole, max_tokens=TOKENS), "tensor": TensorParallel.shard(whole)}
        return {write(f"pickles/{name}-parallel.pt", saved(m)): case(m, *routed) for name, m in layers.items()}


def write_packed():
    found, x = {}, torch.randn(TOKENS, 72)  # so that the last group is partial
    for format, group_size in (("int4", 32), ("int8", 64), ("fp8", 128)):
        for size, shape, dtype in ((group_size, (2, 6, 72), BF16), (None, (12, 72), F16)):
            w = packed(torch.randn(shape).to(dtype), format, size).to(BF16)  # the cast is part of a pickle
            name, rows = f"{format}-{'groups' if size else 'channels'}", x.to(dtype)
            write(f"pickles/packed-{name}.pt", saved(w))
            write(f"state_dicts/{name}.pt", saved(w.state_dict()))
            output = gs.grouped_gemm(rows.view(2, -1, 72), w) if size else gs.gemm(rows, w)
            found[name] = {"format": format, "group_size": size, "values": w.dequantize(), "x": rows, "output": output}
    return found


def write_results(routed):
    pairs, explanation = moe.sort_pairs(routed[1], EXPERTS, weights=routed[2]), gs.explain(16, 256, 512, device="h100")
    write("pickles/sorted-pairs.pt", saved(pairs))
    write("pickles/explanation.pkl", pickle.dumps(explanation))
    for module in MODULES:
        write(f"pickles/names-{module}.pkl", pickle.dumps(shared.public(module)))
    return {"pairs": pairs._asdict(), "instance": explanation.instance, "explanation": str(explanation)}


def write_saved(routed):
    found = {}
    for scheme in SCHEMES:
        model = converted(Network(), scheme, fast_accum=scheme != "fp8")
        gs.nn.save(model, SAMPLES / (name := f"saved/{scheme}.safetensors"))
        (SAMPLES / name).chmod(0o644)
        found[name] = case(model, *routed) | {"fast_accum": scheme != "fp8"}
    return found


def write_models():
    ids = torch.randint(3, 16, (2, 12))
    pickles, folders = {}, {}
    for family in ("mixtral", "llama4_text"):
        stock = tiny_moe(family)
        models = {"stock": stock} | {str(each): converted(copy.deepcopy(stock), each) for each in (None, "fp8")}
        if family == "mixtral":
            models["int4_weights"] = converted(copy.deepcopy(stock), "int4_weights")
        for scheme, model in models.items():
            result = {"inputs": (ids,), "output": model(ids).logits}
            pickles[write(f"models/{family}-{scheme.lower()}.pt.gz", saved(model))] = result
            if scheme in SCHEMES:
                model.save_pretrained(SAMPLES / (name := f"pretrained/{family}-{scheme}"))
                assert torch.equal(from_pretrained(SAMPLES / name)(ids).logits, result["output"])
                folders[name] = result
    return {"models": pickles, "pretrained": folders}


class Program(torch.nn.Module):
    """Makes each call twice: for a new result, and into `out=`."""

    def __init__(self, calls, **held):
        super().__init__()
        self.calls, self.held = calls, torch.nn.ModuleDict(held)

    def forward(self, tensors):
        results = {}
        for name, call in self.calls(argparse.Namespace(**tensors, **self.held)).items():
            new = call()
            both = (new, call(out=tree_map_only(torch.Tensor, torch.zeros_like, new)))
            results[name] = [[each] if isinstance(each, torch.Tensor) else list(each) for each in both]
        return results


def products(t):
    return {
        "gemm": lambda **out: gs.gemm(t.q, t.w8[0], t.scale, t.w_scale[0], bias=t.bias[0], fast_accum=False, **out),
        "grouped": lambda **out: gs.grouped_gemm(t.x, t.w, group_sizes=t.sizes, bias=t.bias, max_sms=8, **out),
        "wgrad": lambda **out: gs.grouped_gemm_wgrad(t.x, t.x[:, :8], group_ends=t.ends, out_dtype=F32, **out),
        "linear fp8": lambda **out: gs.linear(t.x, t.w8[0], t.w_scale[0], bias=t.bias[0], scale_ub=2.0, **out),
        "rowwise fp8": lambda **out: gs.quantize_rowwise(t.x, dtype=E5M2, scale_ub=2.0, **out),
        "blockwise fp8": lambda **out: gs.quantize_blockwise(t.x, block=(128, 128), **out),
    }


def stages(t):
    layer = (t.x, t.ids, t.weights, t.gate_up, t.down, t.gate_up_scale, t.down_scale)
    return {
        "route": lambda **out: gs.route(t.logits, 2, method="sigmoid", scale=2.5, **out),
        "sort": lambda **out: moe.sort_pairs(t.ids, 2, weights=t.weights, first_expert=1, **out),
        "gather fp8": lambda **out: moe.gather(t.x, t.ids[:, 0], t.weights[:, 0], out_dtype=E4M3, **out),
        "activate": lambda **out: moe.activate(t.x, t.x.flip(0), activation="swiglu_clamped", limit=1.0, **out),
        "combine": lambda **out: moe.combine(t.x, t.ids, t.weights, out_dtype=F32, **out),
        "scatter_add": lambda **_: moe.scatter_add(t.x, t.ids[:, 0], out=t.x.flip(0)),
        "experts fp8": lambda **out: moe.experts(*layer, activation="gelu", **out),
    }


def packed_products(t):
    return {
        "gemm": lambda **out: gs.gemm(t.x, t.dense, **out),
        "grouped": lambda **out: gs.grouped_gemm(t.x, t.gate_up, group_sizes=t.sizes, **out),
        "experts": lambda **out: moe.experts(t.x, t.ids, t.weights, t.gate_up, t.down, activation="relu", **out),
    }


class Backward(torch.nn.Module):
    """What a traced backward pass holds for an input that has no gradient."""

    def forward(self, x):
        return torch.ops.gemmsmith.no_gradient(x, [2, 3], F32, "w has no gradient")


def export(name, module, inputs, **options):
    program = torch.export.export(module, inputs, **options)
    program.example_inputs = None  # expected.pt.gz has them
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which holds the writer's paths
    torch.export.save(program, file := io.BytesIO())
    return write(f"exported/{name}.pt2", file.getvalue())


def write_exported(routed):
    x, ids, weights = routed
    w, sizes = torch.randn(EXPERTS, 16, HIDDEN).to(BF16), torch.tensor([9, 0, 5])
    (q, scale), (w8, w_scale) = gs.quantize_rowwise(x), gs.quantize_rowwise(w)
    dense = {"x": x, "w": w, "q": q, "scale": scale, "w8": w8, "w_scale": w_scale, "bias": torch.randn(EXPERTS, 16)}
    routing, plain = {"x": x, "ids": ids, "weights": weights}, expert_weights(EXPERTS, HIDDEN, INNER, "cpu")
    layer = expert_weights(EXPERTS, HIDDEN, INNER, "cpu", fp8=True) | {"logits": torch.randn(TOKENS, 8)}
    held = {"dense": packed(w[0], "int8"), "gate_up": packed(plain["gate_up"], "int4", 32)}
    programs = {
        "products": (Program(products), dense | {"sizes": sizes, "ends": sizes.cumsum(0)}),
        "stages": (Program(stages), routing | layer),
        "packed": (Program(packed_products, **held, down=packed(plain["down"], "fp8")), routing | {"sizes": sizes}),
    }
    found = {export(name, module, (tensors,)): case(module, tensors) for name, (module, tensors) in programs.items()}

    model, shapes = converted(Network(), "fp8"), [{0: torch.export.Dim("tokens")}] * 3
    export("model", model, tuple(each[:5].clone() for each in routed), dynamic_shapes=shapes)
    export("backward", Backward(), (x,))
    return {"exported": found, "exported_model": case(model, *routed)}


def write_tuning():
    recording, table, choices, explained = SAMPLES / "recording.csv", SAMPLES / "table.json", {}, []
    with gs.configure(record=recording):
        for call in CALLS.values():
            call()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        with tune_support.pretend(patch) as gpu:
            # Times that owe nothing to the cost model, so that following the table shows.
            bench = tune_support.MadeUpBench(gpu, lambda name: 10 + zlib.crc32(name.encode()) % 90)
            tune_support.tune(bench, recording, "--table", tuned := Path(folder, "table.json"))
            tune_support.tune(bench, f"{shared.M}x{shared.N}x{shared.K}", "--batch-invariant", "--table", tuned)
        shutil.copyfile(tuned, table)
    for name, call in CALLS.items():
        with pytest.MonkeyPatch.context() as patch, tune_support.pretend(patch), gs.configure(table=table):
            lines = shared.logged(call)
        choices[name] = [re.fullmatch(r".*: (\S+), chosen by the table .*", line)[1] for line in lines]

    queries = [{"weights": w, "groups": g} for w in (*shared.FORMATS, *shared.PACKED) for g in (None, shared.GROUPS)]
    for query in [*queries, *({"weights": w, "dtype": BF16} for w in ("e4m3", "block", "int8"))]:
        with gs.configure(table=table):
            explanation = gs.explain(shared.M, shared.N, shared.K, device="h100", **query)
        assert "the table" in str(explanation) and "cost model" not in str(explanation), explanation
        explained.append((query, explanation.instance))
    return {"choices": choices, "explained": explained}


def parameters(function):
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default)])]
        for each in inspect.signature(function).parameters.values()
    ]


def signatures():
    found = {"signatures": {}, "properties": {}}
    for module in MODULES:
        for path, value in shared.public(module).items():
            found["signatures"][path] = {"": parameters(value)}
            own = [each for each in getattr(value, "__mro__", ()) if each.__module__.startswith("gemmsmith")]
            for name in sorted({name for each in own for name in vars(each) if not name.startswith("_")}):
                if callable(member := getattr(value, name)):
                    found["signatures"][path][name] = parameters(member)
                else:
                    found["properties"].setdefault(path, []).append(name)
    return found


def flag(action):
    """Its default, and lists of values that it accepts."""
    if action.nargs == 0:
        return {"default": repr(action.default), "accepts": [[]]}
    by_metavar = {"MxN": ["128x64"], "yes|no": ["yes", "no"], "1,16": ["1", "1,16"], "128x120": ["128x120"]}
    by_metavar |= {"SHAPES": ["16x256x512"], "GLOB": ["sm90_*"]}
    words = list(action.choices or by_metavar.get(action.metavar, ["2"]))
    if action.metavar == "NAME":
        from codegen.catalog import shipped

        words = sorted({getattr(each, action.dest) for each in shipped() if hasattr(each, action.dest)})
    elif action.dest == "archs":
        from codegen.catalog import shipped

        words = ["all", *sorted({arch for each in shipped() for arch in each.archs})]
    return {"default": repr(action.default), "accepts": [[w] for w in words] + [words[:1] * 2] * (action.nargs == "+")}


def write_surface():
    names = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("gemmsmith::"))
    names = [name.removeprefix("gemmsmith::") for name in names]
    commands, flags = {}, {}
    for program in ("gemmsmith", "codegen"):
        for command, parser in shared.commands_of(shared.parser_of(program)).items():
            actions = [each for each in parser._actions if each.dest != "help"]
            commands[f"{program} {command}"] = [
                word for each in actions if not each.option_strings for word in flag(each)["accepts"][-1]
            ]
            flags |= {f"{program} {command} {name}": flag(each) for each in actions for name in each.option_strings}
    surface = {"all": {module: __import__(module, fromlist=["_"]).__all__ for module in MODULES}, **signatures()}
    surface["schemas"] = {name: str(getattr(torch.ops.gemmsmith, name).default._schema) for name in names}
    write_json("surface.json", surface | {"commands": commands, "flags": flags})


def main():
    git = ["git", "-C", Path(gs.__file__).resolve().parent, "describe", "--always", "--dirty", "--exclude=*"]
    state = subprocess.run(git, capture_output=True, text=True).stdout.strip()
    if not state.startswith(COMMIT) or state.endswith("dirty"):
        raise SystemExit(f"gemmsmith must come from an unchanged checkout of {COMMIT}, not {state or gs.__file__}")
    shutil.rmtree(SAMPLES, ignore_errors=True)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    routed = routed_tokens(TOKENS, HIDDEN, EXPERTS, 2, "cpu")
    expected = {
        "versions": {"torch": str(torch.__version__), "transformers": transformers.__version__},
        "routed": routed,
        "layers": write_layers(routed),
        "distributed": write_distributed(routed),
        "packed": write_packed(),
        "saved": write_saved(routed),
        **write_results(routed),
        **write_models(),
        **write_exported(routed),
        **write_tuning(),
    }
    write("expected.pt.gz", saved(expected))
    write_surface()


if __name__ == "__main__":
    main()

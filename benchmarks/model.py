"""Tokens per second of a transformers model with Qwen3-30B-A3B's layers and random weights."""

import argparse
import copy
import inspect
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import gemmsmith
import gemmsmith.transformers

from .__main__ import row_counts

QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
BASELINE = "grouped_mm"
FP8 = "gemmsmith FP8"
# Of a typical token's logits, beside the baseline's. Rounding also changes some choices of expert.
MAX_ERROR = {FP8: 0.25, "gemmsmith": 0.05, "batched_mm": 0.05, BASELINE: 0.05}
ROUND_SECONDS = 0.02

Step = Callable[[], Tensor]


class Case(NamedTuple):
    phase: str  # prefill, decode or "decode, graph"
    batch: int
    length: int  # of each prompt


def make_models(geometry: dict[str, Any], layers: int, device: str) -> dict[str, Any]:
    """The 16-bit contenders share their weights."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_moe", num_hidden_layers=layers, **geometry)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # With the default of 0.02, attention drowns the embeddings, and all tokens choose the same few experts.
    model.get_input_embeddings().weight.normal_()
    models = {}
    for name in (BASELINE, "batched_mm", "gemmsmith"):
        models[name] = copy.deepcopy(model, {id(each): each for each in model.parameters()})
        models[name].set_experts_implementation(name)
    return models | {FP8: gemmsmith.convert(copy.deepcopy(model), progress=False)}


def prefill(model: Any, ids: Tensor) -> Step:
    return lambda: model(ids, use_cache=True, logits_to_keep=1).logits


def _with(model: Any, cache: Any) -> dict[str, Any]:
    """Later releases of transformers have renamed the keyword."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def decode(model: Any, cache: Any, ids: Tensor) -> Step:
    """One more token for each sequence, always at the same position."""
    prompts = [(layer.keys, layer.values) for layer in cache.layers]
    keywords = _with(model, cache)

    def step() -> Any:
        logits = model(ids, **keywords).logits
        for layer, kept in zip(cache.layers, prompts, strict=True):
            layer.keys, layer.values = kept
        return logits

    return step


def captured(step: Step) -> Step:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()
    logits.fill_(torch.nan)

    def replay(_inputs: Step = step) -> Tensor:  # the graph reads tensors that only `step` keeps alive
        graph.replay()
        return logits

    return replay


def seconds(step: Step, calls: int, device: str) -> float:
    """By the host's clock, since an eager model's speed is often the host's."""
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / calls


def steps_of(models: dict[str, Any], case: Case) -> dict[str, Step]:
    stock = models[BASELINE]
    ids = torch.randint(stock.config.vocab_size, (case.batch, case.length + 1), device=stock.device)
    if case.phase == "prefill":  # where batched_mm would copy an expert for every token
        return {name: prefill(model, ids[:, :-1]) for name, model in models.items() if name != "batched_mm"}
    cache = transformers.DynamicCache(config=stock.config)
    stock(ids[:, :-1], logits_to_keep=1, **_with(stock, cache))
    steps = {name: decode(model, cache, ids[:, -1:]) for name, model in models.items()}
    return steps if case.phase == "decode" else {name: captured(step) for name, step in steps.items()}


def measure(models: dict[str, Any], case: Case, rounds: int) -> dict[str, Any]:
    steps, device = steps_of(models, case), models[BASELINE].device.type
    expected, errors = steps[BASELINE]().float(), {}
    for name, step in steps.items():
        errors[name] = ((step() - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()
        if not errors[name] <= MAX_ERROR[name]:
            raise ArithmeticError(f"the logits of {name} are off by {errors[name]:.3f} in {case}")
    calls = {name: max(1, round(ROUND_SECONDS / seconds(step, 1, device))) for name, step in steps.items()}
    times = [{name: seconds(step, calls[name], device) for name, step in steps.items()} for _ in range(rounds)]
    tokens = case.batch * (case.length if case.phase == "prefill" else 1)
    rates = {name: tokens / statistics.median(each[name] for each in times) for name in steps}
    return {**case._asdict(), "tokens_per_second": rates, "error": errors}


def table(names: list[str], results: Iterator[dict[str, Any]]) -> Iterator[str]:
    yield f"| phase | batch | prompt | {' | '.join(names)} |"
    yield "| --- " + "| ---: " * (2 + len(names)) + "|"
    for result in results:
        rates = result["tokens_per_second"]
        cells = [
            f"{rates[name]:,.0f} ({rates[name] / rates[BASELINE]:.2f}x)" if name in rates else "" for name in names
        ]
        yield f"| {result['phase']} | {result['batch']} | {result['length']} | {' | '.join(cells)} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="of the model's 48; each takes up to 2.5 GB")
    parser.add_argument("--prefill", type=row_counts, default=(512, 4096), metavar="512,4096", help="prompt lengths")
    parser.add_argument("--decode", type=row_counts, default=(1, 32), metavar="1,32", help="batch sizes")
    parser.add_argument("--context", type=int, default=512, help="the length of the prompts before decoding")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contender gets; the median counts")
    parser.add_argument("--output", type=Path, help="a JSON line for each row is appended to this file")
    arguments = parser.parse_args(argv)
    if min(arguments.layers, arguments.context, arguments.rounds) < 1:
        parser.error("--layers, --context and --rounds must be at least 1")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    cases = [Case("prefill", 1, length) for length in arguments.prefill]
    cases += [
        Case(phase, size, arguments.context) for phase in ("decode", "decode, graph") for size in arguments.decode
    ]
    setting = {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "layers": arguments.layers,
    }

    def results(models: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for case in cases:
            result = measure(models, case, arguments.rounds)
            if arguments.output:
                arguments.output.parent.mkdir(parents=True, exist_ok=True)
                with arguments.output.open("a") as file:
                    print(json.dumps(setting | result), file=file)
            yield result

    print(f"Tokens per second: {', '.join(f'{key} {value}' for key, value in setting.items())}\n")
    with torch.no_grad():
        models = make_models(QWEN3_30B_A3B, arguments.layers, "cuda")
        for line in table(list(models), results(models)):
            print(line, flush=True)


if __name__ == "__main__":
    main()

"""Trains a transformers model with Qwen3-30B-A3B's layers under each implementation of experts, from one start."""

import argparse
import statistics
import time
from typing import Any, NamedTuple

import torch
import transformers

import gemmsmith.transformers  # noqa: F401 (it registers the implementation)

from .model import QWEN3_30B_A3B

WARM_UP = 2  # steps
LENGTH = 512  # of a sequence
SUCCESSORS = 4  # that a token may have, so the least loss is log(4)


class Run(NamedTuple):
    losses: list[float]
    seconds: float  # of a forward and a backward pass, without the optimizer
    peak_bytes: int  # with the parameters and the optimizer's state


def sequences(steps: int, count: int, length: int, vocabulary: int) -> torch.Tensor:
    """`[steps, count, length]` tokens of a Markov chain, which a model can learn."""
    generator = torch.Generator().manual_seed(0)
    successors = torch.randint(vocabulary, (vocabulary, SUCCESSORS), generator=generator)
    tokens = [torch.randint(vocabulary, (steps, count), generator=generator)]
    for choice in torch.randint(SUCCESSORS, (length - 1, steps, count), generator=generator):
        tokens.append(successors[tokens[-1], choice])
    return torch.stack(tokens, -1)


def train(config: Any, implementation: str, batches: torch.Tensor) -> Run:
    torch.manual_seed(0)
    with torch.device(batches.device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation=implementation
        )
    # With the default of 0.02, attention drowns the embeddings, and all tokens choose the same few experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    optimizer, losses, spans = torch.optim.AdamW(model.parameters(), 3e-4, fused=True), [], []
    if batches.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    for batch in batches:
        batch[0, 0].item()  # waits for the optimizer
        start = time.perf_counter()
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        losses.append(loss.item())
        spans.append(time.perf_counter() - start)
        optimizer.step()
        optimizer.zero_grad()
    return Run(losses, statistics.median(spans[WARM_UP:]), torch.cuda.max_memory_allocated() if batches.is_cuda else 0)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.train_model", description=__doc__)
    parser.add_argument("--implementations", nargs="+", default=["grouped_mm", "gemmsmith"])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--experts", type=int, default=QWEN3_30B_A3B["num_experts"])
    parser.add_argument(
        "--vocabulary", type=int, default=4096, help="small, or a few layers' head would take most time"
    )
    parser.add_argument("--sequences", type=int, default=16, help=f"of {LENGTH} tokens, in each step")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args(argv)
    if arguments.steps <= WARM_UP:
        parser.error(f"--steps must be above {WARM_UP}")
    sizes = {
        "num_hidden_layers": arguments.layers,
        "num_experts": arguments.experts,
        "vocab_size": arguments.vocabulary,
    }
    batches = sequences(arguments.steps, arguments.sequences, LENGTH, arguments.vocabulary).to(arguments.device)
    runs: list[Run] = []
    for name in arguments.implementations:
        runs.append(
            run := train(transformers.AutoConfig.for_model("qwen3_moe", **QWEN3_30B_A3B | sizes), name, batches)
        )
        apart = max(abs(own - first) for own, first in zip(run.losses, runs[0].losses, strict=True))
        print(
            f"{name}: {batches[0].numel() / run.seconds:.0f} tokens/s, {run.peak_bytes / 1e9:.2f} GB, loss from "
            f"{run.losses[0]:.3f} to {run.losses[-1]:.3f}, at most {apart:.4f} from the first one's",
            flush=True,
        )


if __name__ == "__main__":
    main()

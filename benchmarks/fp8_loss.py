"""Trains a small mixture-of-experts language model on a text, in bfloat16 and in FP8 from one start."""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gemmsmith as gs

HIDDEN, INNER, HEADS, EXPERTS, TOP_K = 256, 256, 4, 8, 2
BYTES = 256  # are the tokens
PEAK_RATE, WARM_UP = 2e-3, 50
BALANCE = 0.01  # the weight of the loss that spreads the tokens over the experts
HELD_OUT = 20  # one sequence in so many is never trained on
EAGER_STEPS = 2  # before a step is captured


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False), nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        shapes = (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
        gate_up, down = (nn.Parameter(0.02 * torch.randn(shape)) for shape in shapes)
        self.experts = gs.Experts(gate_up, down)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The new residual, and how unevenly the experts were chosen."""
        q, k, v = self.qkv(F.rms_norm(x, (HIDDEN,))).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        tokens = F.rms_norm(x, (HIDDEN,)).flatten(0, 1)
        logits = self.router(tokens).float()
        imbalance = EXPERTS * logits.softmax(-1).mean(0).square().sum()
        return x + self.experts(tokens, *gs.route(logits, TOP_K)).view_as(x), imbalance


class Model(nn.Module):
    def __init__(self, layers: int, length: int) -> None:
        super().__init__()
        self.tokens, self.places = (nn.Parameter(0.1 * torch.randn(size, HIDDEN)) for size in (BYTES, length))
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.head = nn.Linear(HIDDEN, BYTES, bias=False)

    def forward(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """The loss in nats a byte, and the sum of the blocks' imbalances."""
        with torch.autocast(batch.device.type, torch.bfloat16, cache_enabled=False):
            x, imbalances = F.embedding(batch[:, :-1], self.tokens) + self.places, []
            for block in self.blocks:
                x, imbalance = block(x)
                imbalances.append(imbalance)
            logits = self.head(F.rms_norm(x, (HIDDEN,)))
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten()), torch.stack(imbalances).sum()


def split(text: bytes, steps: int, sequences: int, length: int) -> tuple[Tensor, Tensor]:
    """`[steps, sequences, length + 1]` bytes to train on, in shuffled passes, and the held-out sequences."""
    pieces = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, length + 1, length)
    held_out = torch.arange(len(pieces)) % HELD_OUT == 0
    rest, generator = pieces[~held_out], torch.Generator().manual_seed(0)
    passes = [torch.randperm(len(rest), generator=generator) for _ in range(-(-steps * sequences // len(rest)))]
    return rest[torch.cat(passes)[: steps * sequences]].view(steps, sequences, -1), pieces[held_out]


def rate_at(step: int, steps: int) -> float:
    return PEAK_RATE * min((step + 1) / WARM_UP, 1) * (1 + math.cos(math.pi * step / steps)) / 2


def train(precision: str | None, layers: int, batches: Tensor, held_out: Tensor, seed: int) -> dict[str, Any]:
    """The parameters are float32. On a GPU the whole step, with the optimizer, is replayed as one CUDA graph."""
    torch.manual_seed(seed)
    model, on_gpu = Model(layers, batches.shape[2] - 1).to(batches.device), batches.is_cuda
    if precision:
        gs.convert(model, precision=precision, ignore="head", progress=False)
    rate, batch, losses = torch.zeros((), device=batches.device), batches[0].long(), []
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), fused=True, capturable=on_gpu)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss, imbalance = model(batch)
        (loss + BALANCE * imbalance).backward()
        optimizer.step()
        return loss.detach()  # type: ignore[no-any-return]

    graph, start = None, time.perf_counter()
    for index, each in enumerate(batches):
        batch.copy_(each)
        rate.fill_(rate_at(index, len(batches)))
        if on_gpu and index == EAGER_STEPS:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                loss = step()
        if graph:
            graph.replay()
        else:
            loss = step()
        losses.append(loss.clone())
    with torch.no_grad():
        final = sum(model(part.long())[0] * len(part) for part in held_out.split(256)) / len(held_out)
    curve = [round(each, 4) for each in torch.stack(losses).tolist()]
    return {"losses": curve, "held_out": float(final), "seconds": round(time.perf_counter() - start, 1)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_loss", description=__doc__)
    parser.add_argument("text", type=Path, help="of a few megabytes")
    parser.add_argument("--output", type=Path, required=True, help="for the losses, as JSON")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--sequences", type=int, default=64, help="in each step")
    parser.add_argument("--length", type=int, default=128, help="of a sequence, in bytes")
    parser.add_argument("--seed", type=int, default=0, help="of the first weights")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args(argv)
    text = arguments.text.read_bytes()
    if min(arguments.steps, arguments.sequences, arguments.length) < 1:
        parser.error("--steps, --sequences and --length must be at least 1")
    if len(text) <= 2 * arguments.length:
        parser.error(f"{arguments.text} must hold more than two sequences")
    parts = split(text, arguments.steps, arguments.sequences, arguments.length)
    batches, held_out = (part.to(arguments.device) for part in parts)
    runs = {}
    for name, precision in (("bfloat16", None), ("fp8", "fp8")):
        run = runs[name] = train(precision, arguments.layers, batches, held_out, arguments.seed)
        last = run["losses"][-50:]
        print(
            f"{name}: {run['seconds']} s, loss from {run['losses'][0]:.4f} to {sum(last) / len(last):.4f} in the last "
            f"{len(last)} steps, and {run['held_out']:.4f} on held-out text",
            flush=True,
        )
    print(f"fp8 / bfloat16 on held-out text: {runs['fp8']['held_out'] / runs['bfloat16']['held_out']:.4f}")
    card = torch.cuda.get_device_name() if batches.is_cuda else "CPU"
    arguments.output.write_text(json.dumps({"gpu": card, "runs": runs}) + "\n")


if __name__ == "__main__":
    main()

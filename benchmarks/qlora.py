"""Fine-tunes LoRA adapters on a quantized model, and on the same model with its weights dequantized."""

import argparse
import copy
import random
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gemmsmith as gs

COLOURS = ("red", "green", "blue", "white")
GOODS = ("lamps", "chairs", "kettles", "rugs")
CITIES = ("Oslo", "Lima", "Cairo", "Tokyo")


def batches(tokenizer: Any, steps: int, length: int) -> torch.Tensor:
    """Made-up orders in a fixed form. No step sees a text twice, so each loss is one on unseen data."""
    rng, texts = random.Random(0), []
    for _ in range(steps):
        orders = [
            (rng.choice(CITIES), rng.choice(GOODS), rng.choice(COLOURS), rng.randrange(10)) for _ in range(length)
        ]
        texts.append("".join("Ship to {}: {} in {}, {} boxes. Confirmed.\n".format(*order) for order in orders))
    ids: torch.Tensor = tokenizer(texts, truncation=True, max_length=length, return_tensors="pt").input_ids
    return ids


@torch.no_grad()
def dequantized(original: Any, quantized: Any) -> Any:
    """A float32 copy of `original` with the values of the quantized layers."""
    model = copy.deepcopy(original).float()
    for name, layer in quantized.named_modules():
        if isinstance(layer, gs.nn.Linear):
            w, scale = layer.weight, layer.weight_scale
            model.get_submodule(name).weight.copy_(w.dequantize() if scale is None else w.float() * scale[:, None])
    return model


def losses(base: Any, rows: torch.Tensor) -> list[float]:
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer, found = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3), []
    for row in rows.to(base.device):
        loss = model(row[None], labels=row[None]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qlora", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemes", nargs="+", default=["int4_weights", "fp8"], help="any but fp8_block")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--length", type=int, default=64, help="the tokens of a step")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(argv)
    rows = batches(AutoTokenizer.from_pretrained(arguments.model), arguments.steps, arguments.length)
    original = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16, device_map=arguments.device)
    for scheme in arguments.schemes:
        quantized = gs.convert(copy.deepcopy(original), scheme=scheme)
        for name, model in ((f"{scheme}, dequantized", dequantized(original, quantized)), (scheme, quantized)):
            print(f"{name}: {' '.join(f'{loss:.3f}' for loss in losses(model, rows))}", flush=True)


if __name__ == "__main__":
    main()

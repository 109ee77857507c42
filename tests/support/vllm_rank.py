"""One of two ranks that run vLLM's models on CPU tensors: python vllm_rank.py FOLDER PARALLELISM:CHECKPOINT ...

It reads its tokens from the folder, and saves there the logits of each case.
"""

import os
import sys
from pathlib import Path

import torch
import vllm_on_cpu
import vllm_support

PARALLELISMS = {
    "tensor": {"tensor_parallel_size": 2},
    "expert": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "data": {"data_parallel_size": 2, "enable_expert_parallel": True},
}

folder, rank, results = Path(sys.argv[1]), int(os.environ["RANK"]), {}
for case in sys.argv[2:]:
    parallelism, checkpoint = case.split(":")
    options = PARALLELISMS[parallelism] | {"distributed_executor_backend": "external_launcher"}
    model, config = vllm_on_cpu.load(checkpoint, **options)
    tokens = torch.load(folder / "tokens.pt")[rank if parallelism == "data" else 0]
    experts = [layer.quant_method.moe_kernel.fused_experts for layer in vllm_support.expert_layers(model)]
    assert all(type(each).__module__.startswith("gemmsmith") for each in experts)
    results[case] = vllm_on_cpu.logits(model, config, tokens)
torch.save(results, folder / f"{rank}.pt")

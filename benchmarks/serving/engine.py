"""Starts one engine in this process, and measures its steps."""

import functools
import os
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import model

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # or the profiler would not see the model
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}
PROFILED_STEPS = 32


class Load(NamedTuple):
    requests: int
    prompt: int
    steps: int  # of decoding; without any, the prompt is what is timed

    @property
    def tokens_per_step(self) -> int:
        return self.requests * (1 if self.steps else self.prompt)


LOADS = {"decode, batch 1": Load(1, 128, 128), "decode, batch 32": Load(32, 128, 128), "prefill": Load(1, 4096, 0)}


class Engine:
    def __init__(self, format: str, layers: int, kernels: str) -> None:
        """`kernels` is "gemmsmith", or one of vLLM's names for a MoE back end."""
        os.environ.update(ENVIRONMENT, GEMMSMITH_SERVE=str(int(kernels == "gemmsmith")))
        import vllm
        from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader
        from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

        @register_model_loader("seeded")
        class SeededLoader(DummyModelLoader):  # type: ignore[misc]
            def load_weights(self, built: torch.nn.Module, _: object) -> None:
                model.fill(built)

        vllm.ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)  # saves it a process
        folder = Path(tempfile.gettempdir(), f"gemmsmith-serving-{format}-{layers}-{kernels}")  # in the cache's key
        model.write_config(folder, format, layers)
        started = time.perf_counter()
        self.llm = vllm.LLM(
            str(folder),
            load_format="seeded",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=4112,
            max_num_batched_tokens=4096,
            max_num_seqs=32,
            kv_cache_memory_bytes=layers * 2**25,
            gpu_memory_utilization=0.05,
            compilation_config={"cudagraph_capture_sizes": [1, 32]},
            moe_backend="auto" if kernels == "gemmsmith" else kernels,
        )
        self.sampling = functools.partial(vllm.SamplingParams, temperature=0, ignore_eos=True, detokenize=False)
        self.version, self.vocabulary = vllm.__version__, model.vocabulary(layers)
        for load in LOADS.values():
            self.generate(load, min(load.steps, 4))
        self.start_seconds = time.perf_counter() - started  # until it has answered each kind of request

    def generate(self, load: Load, steps: int, **wanted: int) -> Any:
        requests = [{"prompt_token_ids": row} for row in _prompts(load, self.vocabulary)]
        return self.llm.generate(requests, self.sampling(max_tokens=1 + steps, **wanted), use_tqdm=False)

    def log_probabilities(self) -> list[float]:
        """Of a fixed prompt's tokens, by which the report sees whether two engines compute the same model."""
        [result] = self.generate(Load(1, 512, 0), 0, prompt_logprobs=0)
        pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
        return [round(step[token].logprob, 4) for token, step in pairs]

    def tokens_per_second(self, load: Load, rounds: int) -> float:
        def seconds(steps: int) -> float:
            return statistics.median(_wall_seconds(lambda: self.generate(load, steps)) for _ in range(rounds))

        step = (seconds(load.steps) - seconds(0)) / load.steps if load.steps else seconds(0)
        return load.tokens_per_step / step

    def kernel_microseconds(self, load: Load) -> dict[str, float]:
        """Each kernel's share of a step. Profiling slows all later launches, so call this last."""
        steps = min(load.steps, PROFILED_STEPS)
        times = _profile(lambda: self.generate(load, steps))
        if steps:
            times.subtract(_profile(lambda: self.generate(load, 0)))
        return {name: round(total / max(steps, 1) / 1000, 2) for name, total in times.most_common()}


@functools.cache
def _prompts(load: Load, vocabulary: int) -> list[list[int]]:
    draw = random.Random(load.requests * load.prompt)
    return [draw.choices(range(vocabulary), k=load.prompt) for _ in range(load.requests)]


def _wall_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _profile(call: Callable[[], object]) -> Counter[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = (event for event in profile.events() if event.device_type.name == "CUDA")
    return busy_nanoseconds([(each.time_range.start, each.time_range.end, each.name[:100]) for each in events])


def busy_nanoseconds(kernels: list[tuple[float, float, str]]) -> Counter[str]:
    """From starts and ends in microseconds. Time that two kernels share counts once, for the earlier one."""
    times, covered = Counter[str](), 0.0
    for start, end, name in sorted(kernels):
        times[name] += round(1000 * max(0.0, end - max(start, covered)))
        covered = max(covered, end)
    return times

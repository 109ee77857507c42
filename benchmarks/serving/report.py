"""Sets each run of the plug-in against the fastest of vLLM's own runs of that model on that GPU."""

import statistics
from collections import defaultdict
from typing import Any

Run = dict[str, Any]
LARGEST_DISAGREEMENT = 0.3  # in mean log-probability; vLLM's FP8 back ends differ by 0.07, and unrelated models by 1.1


def markdown(runs: list[Run]) -> str:
    models: dict[str, dict[str, Run]] = defaultdict(dict)
    for run in runs:
        models[f"{run['format']}, {run['layers']} layers, {run['gpu']}, vLLM {run['vllm']}"][run["kernels"]] = run
    return "\n\n".join(f"### {title}\n\n{_compare(by_kernels)}" for title, by_kernels in sorted(models.items()))


def _compare(runs: dict[str, Run]) -> str:
    ours, theirs = runs.get("gemmsmith"), [run for kernels, run in runs.items() if kernels != "gemmsmith"]
    if ours is None or not theirs:
        return "Void: it needs a run of gemmsmith and one of vLLM's kernels."
    pairs = zip(ours["log_probabilities"], theirs[0]["log_probabilities"], strict=True)
    disagreement = statistics.fmean(abs(a - b) for a, b in pairs)
    if not disagreement < LARGEST_DISAGREEMENT:
        return f"Void: the log-probabilities differ by {disagreement:.2f}."

    rows = [["", "vLLM's best", "gemmsmith", "ratio"], ["---", "---:", "---:", "---:"]]

    def add(label: str, values: list[float], own: float, more_is_better: bool = False) -> None:
        best = max(values) if more_is_better else min(values)
        rows.append([label, f"{best:.1f}", f"{own:.1f}", f"{own / best if more_is_better else best / own:.2f}"])

    for load, kernels in ours["microseconds"].items():
        add(f"{load}: GPU µs", [sum(run["microseconds"][load].values()) for run in theirs], sum(kernels.values()))
    for load, rate in ours["tokens_per_second"].items():
        if rates := [run["tokens_per_second"][load] for run in theirs if run["tokens_per_second"]]:
            add(f"{load}: tokens/s", rates, rate, more_is_better=True)
    for label, key in (("start-up: s", "start_seconds"), ("peak memory: GiB", "peak_gib")):
        add(label, [run[key] for run in theirs], ours[key])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"{table}\n\nThe log-probabilities differ by {disagreement:.3f} on average."

"""Check every contender on one problem, then time those that were right."""

from collections.abc import Mapping
from typing import Any

import torch

from . import timing
from .contenders import MissingPeerError
from .problems.base import Answer, Inputs, Problem, widen
from .report import Result
from .suites import Adapter
from .timing import Call


def relative_error(result: Any, answer: Answer) -> float:
    """`result` is a tensor, or quantized values and their scales. Of several answers the largest error counts."""
    if isinstance(answer, tuple):  # Python's max would skip NaN
        return float(torch.tensor([relative_error(*pair) for pair in zip(result, answer, strict=True)]).max())
    values, *scales = timing.result_tensors(result)
    if values.shape != answer.shape:
        raise ValueError(f"the result is {list(values.shape)}, not {list(answer.shape)}")
    difference = (widen(values, scales[0].flatten()) if scales else values) - answer
    return float(difference.norm() / answer.norm())


def checked_error(call: Call, answer: Answer, tolerance: float) -> float:
    """The larger error of an eager call and of a replay into NaN, which exposes work that the graph missed."""
    eager = relative_error(call(), answer)
    results = []
    graph = timing.capture([lambda: results.append(call())], 1)
    for tensor in timing.result_tensors(results[0]):
        tensor.view(torch.uint8).fill_(0xFF)
    graph.replay()
    replayed = relative_error(results[0], answer)
    if not (eager < tolerance and replayed < tolerance):
        raise ArithmeticError(f"relative error {eager:.3g} eagerly and {replayed:.3g} replayed, limit {tolerance}")
    return max(eager, replayed)


def describe_failure(name: str, error: Exception) -> Result:
    """One library's refusal is a result. A fault on the device ends the run, since no later kernel would work."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        raise RuntimeError(f"{name} left the GPU unusable") from error
    if isinstance(error, MissingPeerError):
        return {"missing": str(error)[:300]}
    return {"failed": f"{type(error).__name__}: {error}"[:300]}


def measure(
    problem: Problem[Inputs], adapters: Mapping[str, Adapter[Inputs]], chained: bool, rounds: int = timing.ROUNDS
) -> dict[str, Result]:
    timing.reclaim_memory()
    between = timing.NO_SPACER if chained else timing.spacer()
    launches = timing.launch_count(problem.flops, problem.bytes, len(problem.inputs))
    repeats = min(max(timing.launch_count(problem.flops, problem.bytes, 1), 3), 20)  # the GPU has to run them all
    answer = problem.solve(problem.inputs[0])
    hard = [(inputs, problem.solve(inputs)) for inputs in problem.hard_inputs]
    results: dict[str, Result] = {}
    calls, graphs = {}, {}
    for name, adapter in adapters.items():
        try:
            calls[name] = [adapter(inputs) for inputs in problem.inputs]
            first = calls[name][0]
            error = checked_error(first, answer, problem.tolerance)
            for inputs, hard_answer in hard:
                checked_error(adapter(inputs), hard_answer, problem.tolerance)
            results[name] = {
                "error": round(error, 5),
                "extra_bytes": timing.extra_bytes(first),
                "host_us": round(timing.host_us(first, repeats), 1),
            }
            timing.reclaim_memory()
            graphs[name] = timing.capture(calls[name], launches, between)
        except Exception as failure:
            results[name] = describe_failure(name, failure)
    for name, us in timing.race(graphs, launches, between, rounds).items():
        results[name]["us"] = round(us, 2)
    return results

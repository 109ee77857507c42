"""Time vLLM with its own kernels and with gemmsmith's. Runs that share an output start together and measure in turn."""

import argparse
import fcntl
import json
from pathlib import Path

import torch

from gemmsmith._core.manifest import shipped

from . import model, report
from .engine import LOADS, Engine


def run(arguments: argparse.Namespace) -> None:
    with arguments.output.open("a") as output:
        fcntl.flock(output, fcntl.LOCK_SH)
        engine = Engine(arguments.format, arguments.layers, arguments.kernels)
        record = {name: getattr(arguments, name) for name in ("format", "layers", "kernels")} | {
            "gpu": torch.cuda.get_device_name(),
            "vllm": engine.version,
            "start_seconds": round(engine.start_seconds, 1),
            "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 3),
            "log_probabilities": engine.log_probabilities(),
        }
        fcntl.flock(output, fcntl.LOCK_UN)
        fcntl.flock(output, fcntl.LOCK_EX)  # once no other run is starting or measuring
        timed = LOADS if arguments.rounds else {}
        record["tokens_per_second"] = {name: engine.tokens_per_second(LOADS[name], arguments.rounds) for name in timed}
        engine.kernel_microseconds(LOADS["prefill"])  # the first profile also starts the profiler
        record["microseconds"] = times = {name: engine.kernel_microseconds(load) for name, load in LOADS.items()}
        if arguments.kernels == "gemmsmith" and not any(name in shipped().instances for name in times["prefill"]):
            raise SystemExit("no kernel of gemmsmith ran; is it installed, with its entry point?")
        print(json.dumps(record), file=output)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    one = commands.add_parser("run", help="start one engine and time it")
    one.add_argument("format", choices=list(model.QUANTIZATIONS))
    one.add_argument("kernels", help="gemmsmith, or one of vLLM's MoE back ends, such as auto or triton")
    one.add_argument("--layers", type=int, default=8, help=f"the real model has {model.LAYERS}")
    one.add_argument("--rounds", type=int, default=5, help="of timing by the clock; 0 measures only the GPU's time")
    one.add_argument("--output", type=Path, required=True, help="a JSON line is appended to this file")
    commands.add_parser("report", help="print results as Markdown").add_argument("file", type=Path)
    arguments = parser.parse_args(argv)
    if arguments.command == "report":
        print(report.markdown([json.loads(line) for line in arguments.file.read_text().splitlines()]))
    elif not torch.cuda.is_available():
        parser.error("run needs a GPU")
    else:
        run(arguments)


if __name__ == "__main__":
    main()

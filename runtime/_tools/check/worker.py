"""The process that runs cases. A fault spoils a process's use of the GPU for good, so it ends this one alone."""

import json
import random
import signal
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

from ..._core import settings
from ..._core.device import Device, card, library
from .cases import Case, cases_for

PASSED, WRONG, ERROR, FAULT, HANG = "passed", "wrong", "error", "fault", "hang"

Setup = Callable[[], AbstractContextManager[object]]  # a worker runs inside it, so it must be picklable


class Ready(NamedTuple):
    description: list[str]
    subjects: dict[str, str]  # of each case


class Unable(NamedTuple):
    reason: str


class Planned(NamedTuple):
    kernel: str


class Done(NamedTuple):
    status: str
    detail: str = ""


def _describe(device: Device) -> list[str]:
    runtime = f"HIP {torch.version.hip}" if device.is_amd else f"CUDA {torch.version.cuda}"
    module = Path("/sys/module", "amdgpu" if device.is_amd else "nvidia", "version")
    driver = f"of version {module.read_text().strip()}" if module.is_file() else "of an unknown version"
    return [
        f"torch {torch.__version__} with {runtime}, on a driver {driver}",
        f"{device.name}, with {device.sms} SMs and {device.shared_bytes} bytes of shared memory a block",
        f"kernels for {device.arch}, compiled by {json.loads(library().manifest())['compiler']}",
    ]


def _summary(error: Exception) -> str:
    """Its first line, and the line of a driver that it came from."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name.startswith("check_")]
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
    return kind + str(error).strip().partition("\n")[0] + place


def _run(case: Case) -> Done:
    random.seed(0)
    torch.manual_seed(0)
    try:
        case.run()
    except Exception as error:
        try:
            torch.zeros(1, device="cuda").item()
        except RuntimeError:
            return Done(FAULT, _summary(error))
        return Done(WRONG if isinstance(error, AssertionError) else ERROR, _summary(error))
    return Done(PASSED)


def serve(pipe: Connection, setup: Setup) -> None:
    """Says that it is `Ready`, then answers each case's name with the kernels `Planned` for it and with `Done`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    torch.set_num_threads(1)
    with setup(), torch.no_grad():
        try:
            device = card(0)
        except (AssertionError, RuntimeError) as error:  # a torch without GPU support asserts
            return pipe.send(Unable(f"there is no GPU to check: {error}"))
        cases = {case.name: case for case in cases_for(device)}
        pipe.send(Ready(_describe(device), {name: case.subject for name, case in cases.items()}))
        while True:
            case = cases[pipe.recv()]
            # These replace the user's settings. They are new for each case, which therefore plans all of its calls.
            with settings.use(settings.Settings(on_launch=lambda name: pipe.send(Planned(name)))):
                pipe.send(_run(case))

"""Shares cases out among worker processes, and replaces a worker that dies, faults or stops answering."""

import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from multiprocessing.connection import wait
from typing import NamedTuple

from .worker import FAULT, HANG, Done, Planned, Ready, Setup, Unable, serve

START_SECONDS = 300  # for importing torch and opening the GPU
EXIT_SECONDS = 5  # a process that is stuck in the driver may outlive even SIGKILL


class Outcome(NamedTuple):
    name: str
    status: str
    detail: str
    kernels: list[str]  # that were planned, the latest last


class _Worker:
    def __init__(self, setup: Setup) -> None:
        context = multiprocessing.get_context("spawn")  # a forked process cannot use the GPU
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, setup), daemon=True)
        self.process.start()
        theirs.close()
        self.deadline = time.monotonic() + START_SECONDS
        self.case: str | None = None  # until it has started
        self.kernels: list[str] = []

    def give(self, case: str, seconds: float) -> None:
        self.case, self.kernels, self.deadline = case, [], time.monotonic() + seconds
        if self.process.is_alive():  # else `receive` says how it died
            self.pipe.send(case)

    def receive(self) -> Ready | Unable | Planned | Done:
        try:
            message: Ready | Unable | Planned | Done = self.pipe.recv()
        except (EOFError, ConnectionResetError):
            self.process.join(EXIT_SECONDS)
            code = self.process.exitcode or 0
            return Done(FAULT, f"its process ended with {signal.Signals(-code).name if code < 0 else f'status {code}'}")
        return message

    def stop(self) -> None:
        self.process.kill()
        self.process.join(EXIT_SECONDS)
        self.pipe.close()


def run_cases(
    choose: Callable[[Ready], Iterable[str]], workers: int, timeout: float, setup: Setup
) -> Generator[Outcome, None, None]:
    """Yields the outcome of each case that `choose` takes from those of the GPU, which only a worker can list."""
    pool: list[_Worker] = []
    waiting: deque[str] | None = None
    try:
        pool += (_Worker(setup) for _ in range(workers))
        while pool:
            worker = min(pool, key=lambda each: each.deadline)
            readable = wait([each.pipe for each in pool], max(worker.deadline - time.monotonic(), 0))
            if worker.pipe not in readable and time.monotonic() >= worker.deadline:
                message: object = Done(HANG, f"no answer in {timeout if worker.case else START_SECONDS:g} s")
            elif readable:
                worker = min((each for each in pool if each.pipe in readable), key=lambda each: each.deadline)
                message = worker.receive()
            else:
                continue

            is_lost = False
            match message:
                case Planned(kernel):
                    worker.kernels.append(kernel)
                    continue
                case Unable(reason):
                    raise RuntimeError(reason)
                case Ready() if waiting is None:
                    waiting = deque(choose(message))
                case Done(status, detail):
                    if worker.case is None:
                        raise RuntimeError(f"a worker did not start: {detail}")
                    yield Outcome(worker.case, status, detail, worker.kernels)
                    is_lost = status in (FAULT, HANG)

            if waiting and not is_lost:
                worker.give(waiting.popleft(), timeout)
                continue
            # Once no case is left, the workers that are still starting are of no use either.
            for each in [each for each in pool if each is worker or (not waiting and each.case is None)]:
                pool.remove(each)
                each.stop()
            if waiting:
                pool.append(_Worker(setup))
    finally:
        for each in pool:
            each.stop()

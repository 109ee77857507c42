"""A GPU that only plans, and a bench with made-up times, for testing the tuner and the settings without a card."""

import argparse
import contextlib
import dataclasses
import json
import sys
from types import SimpleNamespace

import torch

from gemmsmith._core import device, plan, settings
from gemmsmith._core.view import View
from gemmsmith._formats.weights import FORMATS
from gemmsmith._select import decision
from gemmsmith._tools.names import label_of
from gemmsmith._tools.tune import command
from gemmsmith._tools.tune.shape import shapes
from gemmsmith._tools.tune.workload import workload

WEIGHTS = {label_of(each): each for each in FORMATS.values()}  # each once, by the name that the tuner prints


def shape(**columns):
    return next(shapes(columns, (), "the test"))


def work_of(place="cpu", **columns):
    return workload(shape(**columns), torch.empty(0, device=place).device, cold_bytes=0)


def decisions(call, given=None):
    """Those that planning the call takes."""
    heard = []
    with settings.use((given or settings.current())._replace(observer=lambda each: heard.append(each))):
        call()
    return heard


@contextlib.contextmanager
def pretend(monkeypatch):
    """CPU tensors plan as if they were on an H100. `gemms(call)` names the GEMM and decode kernels of a call."""
    target, real_card, real_view, ran = device.profile("h100"), device.card, View.of, []

    def finish(builder, *results):
        kernels = [each.instance for each in builder.launches]
        names = [each.name for each in kernels if each.family in ("wgmma", "direct", "decode")]
        return lambda tensors, _: ran.extend(names) or tensors[0]

    def gemms(call):
        ran.clear()
        call()
        return list(ran)

    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("gemmsmith.") and getattr(module, "card", None) is real_card:
            monkeypatch.setattr(module, "card", lambda _: target)
    monkeypatch.setattr(View, "of", lambda *each: dataclasses.replace(real_view(*each), device=torch.device("cuda", 0)))
    monkeypatch.setattr(plan.Builder, "finish", finish)
    monkeypatch.setattr(plan, "_plans", {})
    decision._say.cache_clear()
    with settings.use(settings.Settings()):
        yield SimpleNamespace(device=target, gemms=gemms)


class MadeUpBench:
    """A call takes the sum of `micros(kernel)`, and is wrong if it has a kernel that `is_wrong`."""

    def __init__(self, gpu, micros, is_wrong=lambda name: False):
        self.device, self.gemms, self.micros, self.is_wrong = gpu.device, gpu.gemms, micros, is_wrong
        self.prepared, self.timed = [], []

    def prepare(self, shape):
        self.prepared.append(shape)
        return workload(shape, torch.device("cpu"), cold_bytes=0)

    def _kernels(self, work, entrant):
        with settings.use(entrant):
            return self.gemms(work.calls[0])

    def fault(self, work, entrant):
        return "it is wrong" if any(map(self.is_wrong, self._kernels(work, entrant))) else None

    def race(self, work, entrants):
        kernels = {name: self._kernels(work, entrant) for name, entrant in entrants.items()}
        self.timed += [each for own in kernels.values() for each in own]
        return {name: sum(map(self.micros, own)) for name, own in kernels.items()}


def arguments(*words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args(list(map(str, words)))


def tune(bench, *words):
    command.run(arguments(*words), lambda: bench)


def stored_entries(path):
    return [entry for gpu in json.loads(path.read_text())["devices"] for entry in gpu["entries"]]

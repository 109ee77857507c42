"""Remembers, for each kind of call, the checked and prepared work, so that a repeated call only supplies addresses.

A planner takes the Request, a View or None for each tensor, and then each option under its own name. It raises on wrong
arguments and returns a Plan.
"""

import contextlib
import functools
import inspect
import itertools
import logging
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from . import settings
from .device import Device, card, held, library
from .instance import Instance
from .row_by_row import RowByRow
from .view import ALIGNMENT, SLOT_SHIFT, View, round_up

Tensors = Sequence[Any]
Plan = Callable[[Tensors, list[int]], Any]  # takes a call's tensors and their addresses
Planner = Callable[..., Plan]
Copies = dict[int, Callable[[torch.Tensor], torch.Tensor]]  # what replaces the tensor at each of these places

MAX_PLANS = 16384
SCRATCH_ALIGNMENT = 256
REFUSED_MAP = re.compile("cuTensorMapEncodeTiled failed .* CUDA_ERROR_INVALID_VALUE")

_plans: dict[tuple[Any, ...], Plan] = {}  # the oldest first
_plans_lock = threading.Lock()  # for changes; a look-up needs none


def call(planner: Planner, tensors: Tensors, options: tuple[Any, ...]) -> Any:
    # Types are part of the key because 1 equals True and 1.0.
    key, pointers = [planner, now := settings.current(), options, *map(type, options)], []
    try:
        for tensor in tensors:
            if tensor is None:
                key.append(None)
                pointers.append(0)
            else:
                pointer = tensor.data_ptr()
                # A device is slow to make and to hash, and torch has one kind of accelerator at a time.
                if (place := tensor.get_device()) < 0:
                    place = tensor.device
                key += (tensor.shape, tensor.stride(), tensor.dtype, place, pointer % ALIGNMENT, tensor.is_neg())
                pointers.append(pointer)
        plan = _plans.get(known := tuple(key))
    except (AttributeError, TypeError, RuntimeError):  # no dense tensor, or an unhashable option; the checks name it
        plan, known = None, ()
    if plan is None:
        plan = _new_plan(planner, tensors, options, now)
        with _plans_lock:
            while len(_plans) >= MAX_PLANS:
                del _plans[next(iter(_plans))]
            _plans[known] = plan
    return plan(tensors, pointers)


def listed(results: torch.Tensor | Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Of a plan or an operator whose number of results varies. It returns a single one bare."""
    return [results] if isinstance(results, torch.Tensor) else results


@functools.cache
def argument_names(planner: Planner) -> list[str]:
    """The names of its tensors and then of its options."""
    return list(inspect.signature(planner).parameters)[1:]


@dataclass(frozen=True)
class Request:
    """A call that is being planned."""

    planner: Planner
    views: Sequence[View | None]
    options: tuple[Any, ...]

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(zip(argument_names(self.planner), (*self.views, *self.options), strict=False))

    def plan(self) -> Plan:
        return self.planner(self, **self.arguments)

    def after_copying(self, copies: Copies) -> Plan:
        """A plan that replaces the tensors whose layout no kernel reads, and starts again."""
        planner, options = self.planner, self.options
        return lambda tensors, _: call(
            planner, [copies[i](t) if i in copies else t for i, t in enumerate(tensors)], options
        )

    def after_resolving(self, negated: Sequence[int]) -> Plan:
        """A plan for views with torch's negative bit, whose memory holds the opposite of their values."""
        planner, options = self.planner, self.options

        def run(tensors: Tensors, _: list[int]) -> Any:
            resolved = {i: tensors[i].detach().resolve_neg() for i in negated}
            views = {id(copy): tensors[i] for i, copy in resolved.items()}

            def written_back(result: Any) -> Any:
                if id(result) not in views:
                    return result
                views[id(result)].detach().copy_(result)
                return views[id(result)]

            results = call(planner, [resolved.get(i, tensor) for i, tensor in enumerate(tensors)], options)
            return tuple(map(written_back, results)) if isinstance(results, tuple) else written_back(results)

        return run

    def through_temporary(self, *outputs: int) -> Plan:
        """A plan for outputs that kernels cannot write in place: it writes contiguous copies, and copies them back."""
        planner, options = self.planner, self.options

        def run(tensors: Tensors, _: list[int]) -> Any:
            spare = {i: tensors[i].detach().clone(memory_format=torch.contiguous_format) for i in outputs}
            call(planner, [spare.get(i, tensor) for i, tensor in enumerate(tensors)], options)
            results = tuple(tensors[i] for i in outputs)
            for i in outputs:
                tensors[i].detach().copy_(spare[i])
            return results if len(results) > 1 else results[0]

        return run


def _new_plan(planner: Planner, tensors: Tensors, options: tuple[Any, ...], now: settings.Settings) -> Plan:
    request = Request(planner, views_of(argument_names(planner), tensors), options)
    if negated := [i for i, tensor in enumerate(tensors) if tensor is not None and tensor.is_neg()]:
        return request.after_resolving(negated)
    with settings.pinned(now):
        plan = request.plan()
    if now.record:
        now.record.add(planner, request.arguments)
    return plan


def _hold_plain_maps(plain: bool) -> None:
    with _plans_lock:
        held["plain_maps"] = plain
        card.cache_clear()
        _plans.clear()


def _without_clipped_maps(request: Request, tensors: Tensors) -> Any:
    """Repeats a call whose tensor map the driver refused. The launches before that one wrote only scratch memory."""
    _hold_plain_maps(True)
    try:
        result = call(request.planner, tensors, request.options)
    except Exception:
        _hold_plain_maps(False)  # they were not the cause
        raise
    logging.getLogger("gemmsmith").warning("the driver refuses clipped tensor maps, so slower kernels run instead")
    return result


def require_dense(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not a {'nested' if tensor.is_nested else tensor.layout} one")


def views_of(names: Sequence[str], tensors: Tensors, kinds: Sequence[str] = ("cpu", "cuda")) -> list[Any]:
    """Checks that all are tensors on one device, and that the first is not None."""
    for name, tensor in zip(names, tensors, strict=False):
        if not isinstance(tensor, torch.Tensor):
            if tensor is not None or name == names[0]:
                raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
            continue
        require_dense(name, tensor)
        if tensor.device.type not in kinds:
            raise ValueError(f"{name} must be on a CPU or CUDA device, not {tensor.device}")
        if tensor.device != tensors[0].device:
            raise ValueError(f"{name} is on {tensor.device}, but {names[0]} is on {tensors[0].device}")
    return [None if tensor is None else View.of(tensor, slot) for slot, tensor in enumerate(tensors, 1)]


def on_cpu(reference: Callable[..., Any]) -> Plan:
    """A plan that hands the tensors to plain PyTorch code."""
    mode = RowByRow if settings.active().batch_invariant else contextlib.nullcontext

    def run(tensors: Tensors, _: list[int]) -> Any:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), mode():
            return reference(*tensors)

    return run


def aligned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in rows that are contiguous and start on 16 bytes, which every kernel takes."""
    *leading, width = tensor.shape
    padded = tensor.new_empty((*leading, round_up(width, ALIGNMENT // tensor.dtype.itemsize)))
    return padded[..., :width].copy_(tensor.detach())


@dataclass
class Launch:
    instance: Instance
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    params: dict[str, Any]
    maps: dict[str, dict[str, Any]] = field(default_factory=dict)  # arguments of a TensorMap, by its field
    cluster: int = 1
    dependent: bool = False  # may start before the launch before it ends; never for the first of a call
    waits_first: bool = False  # it loads and stores nothing until then, so it may start early after any kernel


class Builder:
    """Collects the allocations and launches of one GPU plan."""

    def __init__(self, request: Request, device: Device | None = None) -> None:
        """`device` is by default the card that the tensors are on."""
        self._request, self._views = request, request.views
        self._place = next(view.device for view in self._views if view)
        self.device = device or card(self._place.index)
        self.launches: list[Launch] = []
        self._allocations: list[View] = []
        self._scratch: View | None = None
        self._scratch_bytes = 0
        self._counters: list[int] = []  # their places
        for name, view in zip(argument_names(request.planner), self._views, strict=False):
            if view:
                self.device.check_format(name, view.dtype)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> View:
        """A result, made anew in every call."""
        self.device.check_format("the result's dtype", dtype)
        slot = len(self._views) + len(self._allocations) + 1
        self._allocations.append(View.contiguous(slot << SLOT_SHIFT, shape, dtype, self._place))
        return self._allocations[-1]

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype, at: int | None = None) -> View:
        """Aligned rows in the call's one scratch buffer: after all others, or `at` an earlier `scratch_end`."""
        self._scratch = self._scratch or self.allocate((0,), torch.uint8)
        offset = self._scratch_bytes if at is None else at
        padded = (*shape[:-1], round_up(shape[-1], ALIGNMENT // dtype.itemsize))
        view = View.contiguous(self._scratch.address + offset, padded, dtype, self._place)
        self._scratch_bytes = max(self._scratch_bytes, round_up(offset + view.span_bytes, SCRATCH_ALIGNMENT))
        return view.reshaped(shape, view.strides)

    def counter(self) -> View:
        """An int32 that is zero when the call's first kernel starts."""
        view = self.allocate((1,), torch.int32)
        self._counters.append(view.index)
        return view

    @property
    def scratch_end(self) -> int:
        return self._scratch_bytes

    def _program(self) -> Callable[..., None]:
        from .._binding import Launch as NativeLaunch
        from .._binding import TensorMap

        device, manifest, launches = self.device, self.device.manifest, []
        for position, each in enumerate(self.launches):
            instance = each.instance
            owner = instance.library or library()
            kernel = owner.kernel(instance.name, device.arch, device.index, instance.shared_bytes)
            params, addresses = manifest.pack(instance.params, each.params)
            maps = [
                TensorMap(manifest.offset(instance.params, f"{name}.opaque"), **arguments)
                for name, arguments in each.maps.items()
            ]
            dependent = device.starts_early and (each.waits_first or (each.dependent and position > 0))
            launch = NativeLaunch(
                kernel, each.grid, each.threads, each.cluster, each.shared_bytes, dependent, params, addresses, maps
            )
            launches.append((owner, launch))
        programs = [
            owner.program(device.index, [launch for _, launch in run])
            for owner, run in itertools.groupby(launches, key=lambda pair: pair[0])
        ]

        def in_turn(*arguments: int) -> None:
            for program in programs:
                program(*arguments)

        return programs[0] if len(programs) == 1 else in_turn

    def finish(self, *results: View) -> Plan:
        """The plan, which returns the tensors of these views: the caller's own, or allocated ones."""
        if on_launch := settings.active().on_launch:
            for each in self.launches:
                on_launch(each.instance.name)
        program, place, index = self._program(), self._place, self.device.index
        allocations = [
            ((self._scratch_bytes,) if view is self._scratch else view.shape, view.strides, view.dtype)
            for view in self._allocations
        ]
        places = [view.index for view in results]
        given = [place for place in places if place < len(self._views)]
        spans = {view.index: view.span_bytes for view in self._views if view and view.numel}
        pairs = [(out, other) for out in given for other in spans if out in spans and other not in given]
        request, clips, counters = self._request, self.device.clips, self._counters
        aside = request.through_temporary(*given)
        current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
        increment_version = torch._C._increment_version
        # The allocator of torch.compile's generated code takes a third of the time of torch.empty.
        allocate_here = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

        def run(tensors: Tensors, pointers: list[int]) -> Any:
            for out, other in pairs:
                if -spans[other] < pointers[other] - pointers[out] < spans[out]:
                    return aside(tensors, pointers)
            tensors = list(tensors)
            for shape, strides, dtype in allocations:
                if current_device() == index:
                    tensor = allocate_here(shape, strides, dtype)
                else:
                    tensor = torch.empty(shape, dtype=dtype, device=place)
                tensors.append(tensor)
                pointers.append(tensor.data_ptr())
            for counter in counters:
                tensors[counter].zero_()
            try:
                program(current_stream(index), *pointers)
            except RuntimeError as error:
                if not (clips and REFUSED_MAP.match(str(error))):
                    raise
                return _without_clipped_maps(request, tensors[: len(request.views)])
            for out in given:  # so that autograd notices if it had saved the old values
                increment_version((tensors[out],))
            return tensors[places[0]] if len(places) == 1 else tuple(tensors[i] for i in places)

        return run

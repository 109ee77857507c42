"""What there is to check on a GPU: each of its instances, and each operator that multiplies in each format."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..._core import settings
from ..._core.device import Device
from ..._core.instance import Instance
from ..._families.block_operands import BlockCodes, BlockRows, BlockTable, BlockWeights
from ..._families.codes import Codes
from ..._families.combine import Combine
from ..._families.decode import Decode
from ..._families.dequantize import Dequantize
from ..._families.gemm import GemmInstance
from ..._families.hidden_gradient import HiddenGradient
from ..._families.route import Route
from ..._families.router import Router
from ..._families.rows import Rows
from ..._families.sort import Sort
from ..._formats.weights import FORMATS
from . import backward, experts, fp8_training, gemms, operators, routing, stages, training_gemms

OPERATORS = "operators"


class Case(NamedTuple):
    name: str
    subject: str  # a family, or OPERATORS
    run: Callable[[], None]  # raises AssertionError if a result is wrong


def drivers_of(instance: Instance) -> list[Callable[[Any], None]]:
    match instance:
        case GemmInstance(epilogue="quantize"):
            return [training_gemms.check_quantizing_gemm]
        case GemmInstance(epilogue="hidden_gradient"):
            return [training_gemms.check_down_gradient]
        case GemmInstance(groups="k_grouped", gather=True):
            return [training_gemms.check_gathered_wgrad]
        case GemmInstance(groups="k_grouped", blockwise=True):
            return [training_gemms.check_blocked_wgrad]
        case GemmInstance(w_dtype="bf16" | "f16") if instance.activation != "none":
            return [experts.check_first_gemm, backward.check_kept_preactivation]
        case GemmInstance() if instance.activation != "none":
            return [experts.check_first_gemm]
        case GemmInstance(groups="dense"):
            return [gemms.check_dense, gemms.check_long_sums]
        case GemmInstance(groups="stacked", dtype="f16"):
            return [gemms.check_grouped, gemms.check_long_sums, experts.check_weighted_rows]
        case GemmInstance(groups="stacked" | "padded"):
            return [gemms.check_grouped, gemms.check_long_sums]
        case GemmInstance(groups="k_grouped"):
            return [gemms.check_wgrad, gemms.check_long_wgrad]
        case Decode():
            return [experts.check_decode_layers]
        case Rows(source="quantize" | "tiles"):
            return [stages.check_quantize_blocks if instance.blockwise else stages.check_quantize]
        case Rows(source="gather"):
            return [stages.check_gather]
        case Rows(source="activate"):
            return [stages.check_activate]
        case Rows(source="scatter"):
            return [stages.check_scatter]
        case Combine():
            return [stages.check_scatter_add if instance.scatter else stages.check_combine]
        case Codes():
            return [stages.check_codes]
        case Dequantize():
            return [backward.check_dequantize]
        case HiddenGradient():
            return [backward.check_hidden_gradient]
        case BlockTable():
            return [fp8_training.check_table]
        case BlockRows():
            return [fp8_training.check_copy if instance.source == "copy" else fp8_training.check_hidden]
        case BlockWeights():
            return [fp8_training.check_weights]
        case BlockCodes():
            return [fp8_training.check_codes]
        case Route():
            return [routing.check_route]
        case Router():
            return [routing.check_router]
        case Sort():
            return [routing.check_sort]
    raise NotImplementedError(f"no driver checks {instance.name}")


def check_instance(instance: Instance) -> None:
    """A driver that is right but never reached its instance has shown nothing, so that is an error."""
    planned, outer = set[str](), settings.current().on_launch

    def note(name: str) -> None:
        planned.add(name)
        if outer:
            outer(name)

    with settings.change(preferred=instance.name, on_launch=note):
        for driver in drivers_of(instance):
            driver(instance)
    if instance.name not in planned:
        raise RuntimeError(f"the driver launched {', '.join(sorted(planned)) or 'nothing'}, but not {instance.name}")


def cases_for(device: Device) -> list[Case]:
    cases = [Case(each.name, each.family, partial(check_instance, each)) for each in device.instances]
    for format in FORMATS.values():
        if any(each.multiplies(format.w_dtype, format.blockwise) for each in device.instances):
            drivers = {"gemm": operators.check_gemm, "grouped_gemm": operators.check_grouped_gemm}
            drivers |= {"experts": operators.check_experts}
            if format.quantizes_inputs:
                drivers["linear"] = operators.check_linear
            if format.w_dtype in ("bf16", "f16"):
                drivers["grouped_gemm_wgrad"] = operators.check_grouped_gemm_wgrad
            cases += [Case(f"{name}:{format.name}", OPERATORS, partial(run, format)) for name, run in drivers.items()]
    if any(isinstance(each, BlockRows) for each in device.instances):
        cases.append(Case("experts:fp8_training", OPERATORS, fp8_training.check_step))
    return cases

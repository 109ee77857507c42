"""How a wgmma instance divides an SM's shared memory and registers."""

from typing import TYPE_CHECKING, NamedTuple

from ..platforms import PLATFORMS
from ..spec import MICROSCALED

if TYPE_CHECKING:
    from .wgmma import Wgmma

SHARED_LIMIT = PLATFORMS["sm90"].archs["sm_90a"]
RESERVED_BYTES = 1024  # of shared memory, beside each block's own
SUBTILE = 64  # rows, and columns
TILE_STAGES, TILE_BYTES = 8, 32  # of the scheduler's pipeline
BARRIER_PAIR_BYTES = 16
MAILBOX_BYTES = 32
SINK_BYTES = 16
MAX_STAGES = 16
WARP_GROUP = 128  # threads
REGISTERS = 512  # of an SM, for one thread of each warp group
GRADIENT_REGISTERS = 120


class SharedPlan(NamedTuple):
    """How shared memory is divided."""

    stages: int
    store_buffers: int
    scale_bias_stages: int


class RegisterPlan(NamedTuple):
    """What a thread has in each role. No consumer registers means that all keep those that they were launched with."""

    producer_registers: int
    gradient_registers: int
    consumer_registers: int


def shared_limit(blocks: int) -> int:
    """The bytes that each of so many blocks on one SM may use."""
    return (SHARED_LIMIT + RESERVED_BYTES) // blocks - RESERVED_BYTES


def storage_bytes(instance: "Wgmma", plan: SharedPlan) -> int:
    """The size of SharedStorage in templates/wgmma/storage.cuh."""
    stages, store_buffers, scale_bias_stages = plan
    subtile_bytes = instance.store_rows * SUBTILE * 2
    buffers = stages * (instance.stage_bytes + instance.stage_scale_bytes)
    buffers += instance.consumers * store_buffers * subtile_bytes + instance.inbox_bytes
    buffers += instance.dynamic * MAILBOX_BYTES + (instance.blockwise and not instance.scales_in_stages) * SINK_BYTES
    scale_bias = scale_bias_stages * 4 * (instance.tile[0] + 2 * instance.tile[1])
    barriers = (stages + scale_bias_stages + TILE_STAGES + 1) * BARRIER_PAIR_BYTES
    return buffers + scale_bias + TILE_STAGES * TILE_BYTES + barriers


def shared_plan(instance: "Wgmma") -> SharedPlan:
    """Stages come first, and the epilogue takes what is left."""

    def fits(plan: SharedPlan) -> bool:
        return storage_bytes(instance, plan) <= shared_limit(instance.resident)

    split_k = instance.schedule == "split_k"
    plan = SharedPlan(
        stages=min(instance.max_stages, MAX_STAGES),
        store_buffers=0 if split_k else 1 if instance.quantizes or instance.shares_scales else 2,
        scale_bias_stages=2 if instance.schedule == "pingpong" else 1,
    )
    while plan.stages > 0 and not fits(plan):
        plan = plan._replace(stages=plan.stages - 1)
    if split_k:
        return plan
    if fits(larger := plan._replace(scale_bias_stages=2)):
        plan = larger
    subtiles = instance.atoms * -(-instance.b_rows // SUBTILE)
    most_buffers = 1 + min(subtiles, 3) if instance.epilogue == "store" else 0
    while plan.store_buffers < most_buffers and fits(larger := plan._replace(store_buffers=plan.store_buffers + 1)):
        plan = larger
    return plan


def _producer_registers(instance: "Wgmma") -> int:
    if instance.resident > 1:
        return 48
    if instance.is_fp8_gradient and not instance.shares_scales:
        return 56
    if instance.epilogue != "store":
        return 72
    if instance.passes > 1 and instance.cluster == (1, 1):
        return 40
    if instance.widens and instance.gather:
        return 80 if instance.weights in MICROSCALED else 72
    return 40 if instance.groups == "dense" else 56 if instance.accumulator_registers > 128 else 88


def register_plan(instance: "Wgmma") -> RegisterPlan:
    """The consumers of a large tile take registers from the producer."""
    producer, gradient = _producer_registers(instance), instance.differentiates * GRADIENT_REGISTERS
    warp_groups = instance.threads // WARP_GROUP
    at_launch = REGISTERS // (warp_groups * instance.resident) // 8 * 8
    left = at_launch * warp_groups - producer - gradient
    is_large = instance.consumers == 2 and instance.accumulator_registers > 96
    rebalances = is_large or instance.differentiates or (instance.resident > 1 and instance.atoms > 1)
    return RegisterPlan(producer, gradient, left // instance.consumers // 8 * 8 if rebalances else 0)

"""The GPU that the tests run on: the card, the emulated one, or with neither an H100, whose tests are then skipped."""

import torch

from gemmsmith._core.device import HOPPER, card, held, profile
from gemmsmith._core.manifest import shipped
from gemmsmith._core.profiles import PROFILES
from gemmsmith._families.gemm import GemmInstance

_NAMES = {each.arch: name for name, each in PROFILES.items()}
TARGET = card(0) if torch.cuda.is_available() else profile(_NAMES[(held["arch"] or HOPPER).partition("@")[0]])

# All that it is meant to run, whether or not they were built.
INSTANCES = [
    each
    for each in shipped().instances.values()
    if TARGET.arch.partition("@")[0] in each.archs and each.shared_bytes <= TARGET.shared_bytes
]
SERVED = {each.w_dtype for each in INSTANCES if isinstance(each, GemmInstance)}  # the types of weights

"""Well-known GPUs as their makers describe them. The rates only rank instances; none is a measurement."""

import re
from itertools import pairwise
from typing import NamedTuple


class Profile(NamedTuple):
    name: str
    arch: str
    sms: int
    shared_bytes: int  # that one block may use
    gigahertz: float
    terabytes: float  # a second, from memory
    products: int  # that an SM adds in one clock with mma.sync or MFMA, from 16-bit operands into float32
    fp8_speedup: int = 1  # of the FP8 instruction that the kernels use
    die_sms: int = 0  # that share an L2, where a GPU has several
    clusters: tuple[int, ...] = ()  # of 2 to 8 blocks, that run at once


SXM_CLUSTERS = (66, 39, 30, 22, 17, 15, 15)
PCIE_CLUSTERS = (57, 35, 28, 21, 14, 14, 14)  # if its 114 SMs lie in seven partitions

# A card that is not listed takes the rates of each SM from the first entry of its architecture.
PROFILES = {
    "a100": Profile("NVIDIA A100 SXM", "sm_80", 108, 166912, 1.41, 2.04, 1024),
    "a10": Profile("NVIDIA A10", "sm_86", 72, 101376, 1.70, 0.60, 512),
    "l40s": Profile("NVIDIA L40S", "sm_89", 142, 101376, 2.52, 0.86, 512, 2),
    "h100": Profile("NVIDIA H100 SXM", "sm_90a", 132, 232448, 1.83, 3.35, 1365, clusters=SXM_CLUSTERS),
    "h100pcie": Profile("NVIDIA H100 PCIe", "sm_90a", 114, 232448, 1.62, 2.04, 1365, clusters=PCIE_CLUSTERS),
    "h200": Profile("NVIDIA H200 SXM", "sm_90a", 132, 232448, 1.83, 4.80, 1365, clusters=SXM_CLUSTERS),
    "b200": Profile("NVIDIA B200", "sm_100", 148, 232448, 1.86, 8.00, 1024),
    "rtx5090": Profile("NVIDIA GeForce RTX 5090", "sm_120", 170, 101376, 2.41, 1.79, 256, 2),
    "mi250": Profile("one die of an AMD Instinct MI250", "gfx90a", 104, 65536, 1.70, 1.64, 512),
    "mi300x": Profile("AMD Instinct MI300X", "gfx942", 304, 65536, 2.10, 5.30, 1024, 2, 38),
    "mi355x": Profile("AMD Instinct MI355X", "gfx950", 256, 163840, 2.40, 8.00, 2048, 1, 32),
}


def profile_key(name: str) -> str:
    """The key of the profile that a name such as "H100" or "NVIDIA A100-SXM4-80GB" means, or else the name itself."""
    words = re.findall("[a-z0-9]+", name.lower())
    joined = map("".join, pairwise(words))  # as in "RTX 5090"
    return next((each for each in (*joined, *words) if each in PROFILES), name)

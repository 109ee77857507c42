"""The kinds of GPU that instances are written for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Platform:
    vendor: str  # its folder under templates/, and its library
    suffix: str  # of its source files
    warp: int  # lanes
    archs: dict[str, int]  # with the shared memory that a block may use


# An instance's name begins with its platform's.
PLATFORMS = {
    "sm90": Platform("cuda", ".cu", 32, {"sm_90a": 232448}),
    "sm80": Platform(
        "cuda", ".cu", 32, {"sm_80": 166912, "sm_86": 101376, "sm_89": 101376, "sm_100": 232448, "sm_120": 101376}
    ),
    "cdna": Platform("hip", ".hip", 64, {"gfx90a": 65536, "gfx942": 65536, "gfx950": 163840}),
}


# A stand-in such as sm_80@sm_90 tests one GPU's code on an H100: it is the same PTX, assembled for sm_90. For
# Blackwell it is older PTX from the same branches of the source.
STAND_INS = {
    "sm_80@sm_90": "compute_80",
    "sm_86@sm_90": "compute_86",
    "sm_89@sm_90": "compute_89",
    "sm_100@sm_90": "compute_89",
    "sm_120@sm_90": "compute_89",
}


def source_arch(arch: str) -> str:
    return arch.partition("@")[0]


def vendor_of(arch: str) -> str:
    return "hip" if arch.startswith("gfx") else "cuda"

# templates/host/gemmsmith.h explains the arguments and symbolic addresses.
# A wrong argument raises ValueError or TypeError; a failure of the driver raises RuntimeError.
from collections.abc import Sequence

class TensorMap:
    def __init__(
        self,
        field_offset: int,
        address: int,
        element_bytes: int,
        dims: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
        swizzle: int,
        l2_promotion: int,
    ) -> None: ...

class Launch:
    def __init__(
        self,
        kernel: int,
        grid: tuple[int, int, int],
        threads: int,
        cluster: int,
        shared_bytes: int,
        dependent: bool,
        params: bytes | bytearray,
        pointer_offsets: Sequence[int],
        maps: Sequence[TensorMap],
    ) -> None: ...

class Program:
    def __call__(self, stream: int, /, *pointers: int) -> None: ...

class Library:
    def __init__(self, path: str) -> None: ...
    def manifest(self) -> str: ...
    def kernel(self, name: str, arch: str, device: int, shared_bytes: int) -> int: ...
    def resident_clusters(self, kernel: int, device: int, threads: int, shared_bytes: int, cluster: int) -> int: ...
    def program(self, device: int, launches: Sequence[Launch]) -> Program: ...

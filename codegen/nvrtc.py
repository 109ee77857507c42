"""Compiles one kernel with NVRTC, since NVIDIA's wheels for CUDA 12 hold that library but no nvcc.

Usage: ``nvrtc.py LIBRARY OPTION... SOURCE -o OUTPUT``. It starts once per file, so it imports only the standard
library.
"""

import ctypes
import os
import sys
from collections.abc import Sequence


def _fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


def compile_cubin(nvrtc: ctypes.CDLL, options: Sequence[str], source: str, output: str) -> None:
    program = ctypes.c_void_p()
    with open(source, "rb") as file:
        status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), file.read(), os.fsencode(source), 0, None, None)
    array = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
    status = status or nvrtc.nvrtcCompileProgram(program, len(options), array)
    print(_fetch(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace"), end="")
    if status:
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        sys.exit(nvrtc.nvrtcGetErrorString(status).decode())
    with open(output, "wb") as file:
        file.write(_fetch(nvrtc, program, "CUBIN"))


if __name__ == "__main__":
    compile_cubin(ctypes.CDLL(sys.argv[1]), sys.argv[2:-3], sys.argv[-3], sys.argv[-1])

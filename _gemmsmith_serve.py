"""The entry points that vLLM and SGLang call in each of their processes.

They lie outside the package because importing `gemmsmith` imports torch, and without the switch nothing may change.
"""

import os


def switched_on() -> bool:
    text = os.environ.get("GEMMSMITH_SERVE", "")
    if text not in ("", "0", "1"):
        raise ValueError(f"GEMMSMITH_SERVE must be 0 or 1, not {text!r}")
    return text == "1"


def vllm() -> None:
    if switched_on():
        from gemmsmith._serving.vllm import register

        register()


def sglang() -> None:
    if switched_on():
        from gemmsmith._serving.sglang import register

        register()

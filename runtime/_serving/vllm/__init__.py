"""The vLLM plug-in. Only `register` may be used without vLLM installed."""

import importlib.metadata
import logging

from ..coverage import Declined, require_tested

TESTED = ("0.26", "0.36")

log = logging.getLogger("vllm.gemmsmith")  # under vLLM's logger, whose handler and format it then has


def register() -> None:
    """Has vLLM show each model to gemmsmith between building it and loading its weights."""
    try:
        require_tested("vLLM", importlib.metadata.version("vllm"), TESTED)
        try:
            from . import hooks, model

            hooks.check()
        except (ImportError, AttributeError) as error:
            raise Declined(f"this vLLM lacks something that the plug-in needs ({error})") from error
    except Declined as reason:
        log.warning("gemmsmith runs no layers; all stay on vLLM's kernels: %s", reason)
        return
    hooks.after_building_a_model(lambda built, config: log.info("%s", model.take_over(built, config)))

"""Finds the class of transformers that a config.json names."""

from typing import Any


def first_named(settings: dict[str, Any]) -> str:
    names = settings.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def model_class(settings: dict[str, Any]) -> Any:
    """None if transformers lacks it."""
    import transformers

    name = first_named(settings)
    if not hasattr(transformers, name):  # a release may be older than the class, as KimiK25 is than Kimi_K25
        exported = vars(transformers)["__all__"]  # `dir` takes a second
        name = next((each for each in exported if each.replace("_", "").lower() == name.lower()), name)
    kind = getattr(transformers, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None

"""A memo that threads can share."""

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def once(most: int) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Like `lru_cache`, which would let two threads that arrive together each compute a result of their own."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        lock, cached = threading.RLock(), functools.lru_cache(most)(function)

        @functools.wraps(function)
        def locked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            with lock:
                return cached(*arguments, **keywords)  # type: ignore[arg-type]

        vars(locked).update(cache_clear=cached.cache_clear, cache_info=cached.cache_info)
        return locked

    return decorate

"""A memo that threads can share."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", covariant=True)


class Memo(Protocol[Arguments, Result]):
    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result: ...

    def cache_clear(self) -> None: ...


def once(most: int) -> Callable[[Callable[Arguments, Result]], Memo[Arguments, Result]]:
    """Like `lru_cache`, which would let two threads that arrive together each compute a result of their own."""

    def decorate(function: Callable[Arguments, Result]) -> Memo[Arguments, Result]:
        lock, cached = threading.RLock(), functools.lru_cache(most)(function)

        @functools.wraps(function)
        def locked(*arguments: Any, **keywords: Any) -> Any:
            with lock:
                return cached(*arguments, **keywords)

        vars(locked).update(cache_clear=cached.cache_clear, cache_info=cached.cache_info)
        return cast(Memo[Arguments, Result], locked)

    return decorate

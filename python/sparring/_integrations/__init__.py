"""Sparring inside transformers and peft. `sparring.integrations` imports each module after its library."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any


def wrap_once(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Sends calls of a library's function or method to `wrapper`, with the original as a first argument."""
    member = inspect.getattr_static(owner, name)
    original = getattr(member, "__func__", member)
    if getattr(original, "_sparring_wrapper", None) is wrapper:
        return

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    wrapped._sparring_wrapper = wrapper  # type: ignore[attr-defined]
    setattr(owner, name, wrapped if member is original else type(member)(wrapped))

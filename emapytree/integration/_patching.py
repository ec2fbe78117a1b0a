"""Changing an object of a framework for a while, where the framework has no hook."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Inside, an object has these attributes of its own. Afterwards it has what it had, or its class's again.

    Args:
        owner: Any object with a `__dict__`.
        **attributes: The values that it has inside the block.
    """
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)

"""Rules that give a layer's per-sample gradients cheaply, by the torch function that it calls.

A rule takes a `Tape` and the function's own arguments, and returns what the function would. It may
raise `NoRule`, and plain vmap then does the work.
"""

from collections.abc import Callable
from typing import Any

from . import attention, convolution, embedding, linear, loss, normalisation, recurrent

RULES: dict[Any, Callable[..., Any]] = {
    function: rule
    for family in (attention, convolution, embedding, linear, loss, normalisation, recurrent)
    for function, rule in family.RULES.items()
}

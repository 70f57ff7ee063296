"""`KeywordModule`: give positional inputs to a model that takes keywords."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ...columns.names import as_names
from ...errors import OptionError, show, show_some


class KeywordModule(nn.Module):
    """Wraps a model that takes keyword inputs and returns named outputs, as Hugging Face's do.

    The wrapper takes its inputs by position, which is how `PrivateTrainer` and declearn pass them.

    Parameters
    ----------
    module:
        The model. It is trained in place, and is this wrapper's attribute `module`.
    inputs:
        The keyword for each input, in the order of the dataset's `x`.
    output:
        The key or attribute of the result to return. With None, the result is returned whole.

    Examples
    --------
    >>> class Counter(torch.nn.Module):
    ...     def forward(self, *, ids, mask):
    ...         return {"total": (ids * mask).sum(1)}
    >>> model = dt.KeywordModule(Counter(), ["ids", "mask"], output="total")
    >>> model(torch.tensor([[5, 6, 7]]), torch.tensor([[1, 1, 0]]))
    tensor([11])
    """

    def __init__(self, module: nn.Module, inputs: Sequence[str], output: str | None = None) -> None:
        super().__init__()
        self.module, self.output = module, output
        self.inputs = as_names(inputs)
        if len(set(self.inputs)) < len(self.inputs) or not all(
            isinstance(n, str) for n in self.inputs
        ):
            raise OptionError(f"inputs must be distinct keywords, not {show(inputs)}.")

    def forward(self, *inputs: Any) -> Any:
        """Pass each of `inputs` to the model under its keyword, and return the chosen output."""
        if len(inputs) != len(self.inputs):
            raise OptionError(
                f"The data gives {len(inputs)} input(s), but the keywords are "
                f"{show_some(self.inputs)}. List one keyword for each."
            )
        result = self.module(**dict(zip(self.inputs, inputs, strict=True)))
        if self.output is None:
            return result
        named = result if isinstance(result, Mapping) else {}
        found = named.get(self.output, getattr(result, self.output, None))
        if found is None:
            offer = f" It has {show_some(named)}." * bool(named)
            raise OptionError(f"The model's result has no output {show(self.output)}.{offer}")
        return found

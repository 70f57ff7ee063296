"""A recurrent layer is linear maps that are reused over time, so its gradient has factors too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..tape import NoRule, Tape, Weight
from .linear import project, record
from .lstm import Steps

State = tuple[torch.Tensor, ...]
Cell = Callable[
    [torch.Tensor, torch.Tensor, State], State
]  # from the input's and the state's terms


def _lstm(given: torch.Tensor, carried: torch.Tensor, state: State) -> State:
    admit, forget, new, emit = (given + carried).chunk(4, dim=-1)
    memory = torch.addcmul(forget.sigmoid() * state[1], admit.sigmoid(), _tanh(new))
    return emit.sigmoid() * memory.tanh(), memory


def _gru(given: torch.Tensor, carried: torch.Tensor, state: State) -> State:
    sizes = [2 * state[0].shape[-1], state[0].shape[-1]]
    (gates, new), (old_gates, old) = given.split(sizes, dim=-1), carried.split(sizes, dim=-1)
    reset, keep = (gates + old_gates).sigmoid_().chunk(2, dim=-1)
    new = torch.addcmul(new, reset, old).tanh_()
    return (torch.addcmul(new, keep, state[0] - new),)


def _tanh(values: torch.Tensor) -> torch.Tensor:
    return values.contiguous().tanh()  # several times faster than on a slice


def _plain(activation: Callable[[torch.Tensor], torch.Tensor]) -> Cell:
    return lambda given, carried, _: (activation(given + carried),)


class _Reused:
    """A linear map that is applied once at each step, and recorded once for all of them."""

    def __init__(self, tape: Tape, weight: Weight, bias: Weight | None, like: torch.Tensor) -> None:
        steps, samples, rows = like.shape[:3]
        self._matrix, self._given = weight.value.T, list[torch.Tensor]()
        given = self._given
        shift = bias.value if bias else weight.value.new_zeros(len(weight.value))

        def by_sample(part: torch.Tensor) -> torch.Tensor:
            return part.view(steps, samples, rows, -1).transpose(0, 1).flatten(1, 2)

        def on_gradient(gradient: torch.Tensor) -> None:
            record(tape, by_sample(torch.stack(given)), by_sample(gradient), weight, bias)

        # Each step starts from its own copy of the bias, whose gradient is that step's.
        shifts = tape.tap(shift.repeat(steps, samples * rows, 1), shift, on_gradient)
        self._shifts = iter(shifts.unbind())

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        self._given.append(x.detach())
        return torch.addmm(next(self._shifts), x, self._matrix)


def _whole_lstm(
    tape: Tape, x: torch.Tensor, state: State, weights: list[Weight], biases: Sequence[Any]
) -> tuple[torch.Tensor, State]:
    """Both linear maps add into the gates, so they have one gradient at their outputs."""
    samples, steps, rows = x.shape[:3]
    given = x.transpose(0, 1).reshape(-1, x.shape[-1])

    def by_sample(part: torch.Tensor) -> torch.Tensor:
        return part.view(steps, samples, rows, -1).transpose(0, 1).flatten(1, 2)

    def on_gradient(gradient: torch.Tensor) -> None:
        back = by_sample(gradient)
        record(tape, by_sample(given.detach()), back, weights[0], biases[0])
        record(tape, by_sample(before), back, weights[1], biases[1])

    terms = F.linear(given, weights[0].value, biases[0] and biases[0].value + biases[1].value)
    terms = tape.tap(terms, given, on_gradient).view(steps, samples * rows, -1)
    states, memory = Steps.apply(terms, *(part.flatten(0, 1) for part in state), weights[1].value)
    before, states = states.detach()[:-1], states.unflatten(1, (samples, rows))
    # A copy, since the model may write into its output.
    output = states[1:].transpose(0, 1).clone(memory_format=torch.contiguous_format)
    return output, (output[:, -1], memory.unflatten(0, (samples, rows)))


def _one_direction(
    tape: Tape, cell: Cell, x: torch.Tensor, state: State, weights: list[Weight], has_biases: bool
) -> tuple[torch.Tensor, State]:
    """`x` is `(samples, steps, sequences of a sample, features)`, and so is the result."""
    biases = weights[2:4] if has_biases else [None, None]
    has_projection = len(weights) % 2
    if cell is _lstm and not has_projection and not weights[1].value.requires_grad:
        return _whole_lstm(tape, x, state, weights, biases)
    terms = project(tape, x, weights[0], biases[0]).transpose(0, 1)
    recur = _Reused(tape, weights[1], biases[1], terms)
    narrow = _Reused(tape, weights[-1], None, terms) if has_projection else None
    state, outputs = tuple(part.flatten(0, 1) for part in state), []
    for given in terms.flatten(1, 2).unbind():
        state = cell(given, recur(state[0]), state)
        state = (narrow(state[0]), *state[1:]) if narrow else state
        outputs.append(state[0])
    shape = terms.shape[1:3]
    last = tuple(part.unflatten(0, shape) for part in state)
    return torch.stack(outputs).unflatten(1, shape).transpose(0, 1), last


def recurrence(
    cell: Cell,
    tape: Tape,
    input: torch.Tensor,
    first: torch.Tensor | Sequence[torch.Tensor],
    parameters: Any,
    has_biases: Any,
    *settings: Any,
) -> Any:
    if not isinstance(has_biases, bool):  # a packed sequence, whose length is its sample's own
        raise NoRule
    layers, dropout, training, bidirectional, batch_first = settings
    weights, directions = list(map(tape.weight, parameters)), 1 + bidirectional
    each = len(weights) // (layers * directions)

    def compute(x: torch.Tensor, *states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x, lasts = x.transpose(1, 2) if batch_first else x, []
        for layer in range(layers):
            x, outputs = F.dropout(x, dropout, training and layer > 0), []
            for backwards in range(directions):
                at = layer * directions + backwards
                own, state = weights[at * each :][:each], tuple(part[:, at] for part in states)
                given = x.flip(1) if backwards else x
                output, last = _one_direction(tape, cell, given, state, own, has_biases)
                outputs.append(output.flip(1) if backwards else output)
                lasts.append(last)
            x = torch.cat(outputs, dim=-1) if bidirectional else outputs[0]
        ends = (torch.stack(parts, dim=1) for parts in zip(*lasts, strict=True))
        return x.transpose(1, 2) if batch_first else x, *ends

    return tape.together(compute, input, *([first] if torch.is_tensor(first) else first))


def one_step(cell: Cell, tape: Tape, input: torch.Tensor, state: Any, *parameters: Any) -> Any:
    """The rule of `nn.LSTMCell` and its like."""
    weights, biases = (
        list(map(tape.weight, parameters[:2])),
        list(map(tape.optional, parameters[2:])),
    )

    def compute(x: torch.Tensor, *before: torch.Tensor) -> State:
        terms = map(functools.partial(project, tape), (x, before[0]), weights, biases or [None] * 2)
        return cell(next(terms), next(terms), before)

    after = tape.together(compute, input, *([state] if torch.is_tensor(state) else state))
    return after[0] if torch.is_tensor(state) else after


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": _plain(torch.tanh),
    "rnn_relu": _plain(torch.relu),
}
RULES = {getattr(torch, name): functools.partial(recurrence, c) for name, c in _CELLS.items()}
RULES |= {getattr(torch, f"{n}_cell"): functools.partial(one_step, c) for n, c in _CELLS.items()}

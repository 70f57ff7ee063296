"""An LSTM's steps as one node of the graph, which spares autograd's copies at every step."""

from typing import Any

import torch

_sigmoid_slope = torch.ops.aten.sigmoid_backward.grad_input
_tanh_slope = torch.ops.aten.tanh_backward


class Steps(torch.autograd.Function):
    """From the input's terms, `(steps, rows, 4 * width)`, to every state and the last memory.

    The states begin with the given one. `weight` gets no gradient, since the terms' gives it.
    """

    @staticmethod
    def forward(ctx: Any, terms: Any, first: Any, memory: Any, weight: Any) -> Any:
        steps, (rows, width) = len(terms), first.shape
        gates = weight.new_empty(steps, rows, 4 * width)
        states, memories = (weight.new_empty(steps + 1, rows, width) for _ in range(2))
        squashed, across = weight.new_empty(steps, rows, width), weight.T.contiguous()
        states[0], memories[0] = first, memory
        # A tanh is slow on a slice, so the new values are made in a tensor of their own.
        news, terms = torch.empty_like(squashed), terms.to(weight.dtype)
        h, c = states.unbind(), memories.unbind()
        for at, (term, gate, new, shown) in enumerate(
            zip(terms, gates, news, squashed, strict=True)
        ):
            admit, forget, raw, emit = torch.addmm(term, h[at], across, out=gate).chunk(4, dim=1)
            new.copy_(raw).tanh_()
            gate.sigmoid_()
            torch.mul(forget, c[at], out=c[at + 1]).addcmul_(admit, new)
            torch.mul(emit, torch.tanh(c[at + 1], out=shown), out=h[at + 1])
        ctx.save_for_backward(gates, news, memories, squashed, weight)
        return states, memories[-1].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, at_states: Any, at_memory: Any) -> Any:
        *saved, weight = ctx.saved_tensors
        at_gates, at_state = torch.empty_like(saved[0]), at_states[-1]
        steps = zip(at_gates, at_states, *saved, strict=False)
        for found, from_above, gate, new, memory, shown in reversed(list(steps)):
            (admit, forget, _, emit), to = gate.chunk(4, dim=1), found.chunk(4, dim=1)
            at_memory = _tanh_slope(at_state * emit, shown).add_(at_memory)
            _sigmoid_slope(at_memory * new, admit, grad_input=to[0])
            _sigmoid_slope(at_memory * memory, forget, grad_input=to[1])
            _tanh_slope.grad_input(at_memory * admit, new, grad_input=to[2])
            _sigmoid_slope(at_state * shown, emit, grad_input=to[3])
            at_memory.mul_(forget)
            at_state = torch.addmm(from_above, found, weight, out=torch.empty_like(new))
        return at_gates, at_state, at_memory, None

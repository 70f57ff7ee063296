"""`PrivateTrainer`: the one private step."""

import math
import numbers
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ...batching.per_row import Group
from ...errors import OptionError, PrivacyError, show, warn, whole_number
from ...sampling.entropy import KeyStream, secret_key
from ...sampling.epoch import Batching
from ...sampling.secret_rng import secret_globals
from ..core.accounting import Budget, Spent
from ..core.accounting.terms import positive
from ..core.budget import mu_of
from ..core.ledger import Ledger, copy_into, entries_of
from ..core.noise import MAX_NOISE, rounded_gaussian
from ..core.sums import GRID
from .accountant import RunAccountant
from .clipping import ClippedSum, OnError
from .loop_guard import LoopGuard
from .losses import as_module
from .method_choice import fastest_exact
from .model_checks import vet_model
from .noise import Noise
from .ranks import ranks_of
from .sample_loss import Rows, SampleLoss
from .units import Units
from .validation import MetricSum


class PrivateTrainer:
    """Computes the gradients of DP-SGD, and leaves the update to an ordinary optimiser.

    All the gradients that it yields are together (epsilon, delta)-differentially private, at the
    values that `spent()` reports. That is, if two datasets differ by adding or removing one unit,
    then no set of results is more than `exp(epsilon)` times as likely under one as under the other,
    plus `delta`. The unit is a person if the data has `person`, and otherwise a row. The number of
    units and the settings are treated as public. docs/topics/privacy.md lists what is not covered.

    Each step draws every unit independently, clips each drawn unit's gradient, and adds Gaussian
    noise to the sum (Abadi et al., 2016, arXiv 1607.00133).

    Parameters
    ----------
    module:
        An ordinary torch model. It is not wrapped, and the only change is that a frozen batch norm
        then stays in eval mode.
    loss:
        A module or a function that is called as `loss(output, y)`, with any reduction. Each row's
        loss is multiplied by its weight `w`.
    data:
        A `TorchDataset`, or anything that one accepts.
    batch_size:
        The expected number of units in a step. It may be as large as the dataset.
    max_grad_norm:
        The norm, over all parameters, to which each unit's gradient is clipped.
    epochs, steps:
        The planned length of training. Give one of the two. An epoch has `units // batch_size`
        steps, and no step is taken beyond the plan.
    epsilon, noise_multiplier:
        Give `epsilon`, and the noise is chosen so that the plan spends it. Or give the noise's
        standard deviation, in units of `max_grad_norm`, and read epsilon from `spent()`.
    delta:
        The delta of the guarantee. Keep it well below one over the number of units.
    accountant:
        How epsilon is computed. Both `"prv"` and `"rdp"` give upper bounds, and `"prv"` is tighter.
    max_budget:
        The most `(epsilon, delta)` that this run and the ledger's other runs may spend together.
    ledger:
        A path or a `Ledger`. Each step is recorded there before it is taken.
    run:
        This run's name in the ledger. A run that starts again under the same name goes on with the
        steps that its plan has left.
    use_csprng:
        If true, the noise comes from AES, and not from a faster generator with a secret seed.
    distributed:
        If true, the ranks of `torch.distributed` share each batch, and get the same gradient. Each
        must hold the whole dataset and make the same calls, and only the first writes the ledger.
        A module in a `DistributedDataParallel` implies it.

    Examples
    --------
    >>> x = torch.randn(1000, 4)
    >>> data = dt.TorchDataset({"x": x, "sick": (x[:, 0] > 0).long()}, y="sick")
    >>> model, loss = torch.nn.Linear(4, 2), torch.nn.CrossEntropyLoss()
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    >>> plan = {"batch_size": 100, "max_grad_norm": 1, "epochs": 2, "epsilon": 3}
    >>> trainer = dt.PrivateTrainer(model, loss, data, **plan)
    >>> for _ in trainer.gradients():
    ...     optimizer.step()
    >>> spent = trainer.spent()
    >>> round(spent.epsilon, 1), spent.delta, spent.unit
    (3.0, 1e-05, 'row')
    """

    _on_error: OnError | None = None

    _guard: LoopGuard | None
    _sample_loss: SampleLoss
    _plan: dict[str, Any]

    def __init__(
        self,
        module: nn.Module,
        loss: Callable[[Any, Any], torch.Tensor],
        data: Any,
        *,
        batch_size: int,
        max_grad_norm: float,
        epochs: int | None = None,
        steps: int | None = None,
        epsilon: float | None = None,
        delta: float = 1e-5,
        noise_multiplier: float | None = None,
        accountant: str = "prv",
        max_budget: Sequence[float] | None = None,
        ledger: Ledger | str | os.PathLike[str] | None = None,
        run: str | None = None,
        use_csprng: bool = False,
        distributed: bool = False,
    ) -> None:
        is_number = isinstance(max_grad_norm, numbers.Real) and not isinstance(max_grad_norm, bool)
        if not (is_number and 0 < max_grad_norm < math.inf):
            raise OptionError(f"max_grad_norm must be a number above 0, not {show(max_grad_norm)}.")
        if (epochs is None) == (steps is None):
            raise OptionError("Give either epochs or steps, since the noise depends on the plan.")
        if run is not None and ledger is None:
            raise OptionError("run names an entry of a ledger. Pass ledger too.")
        if not isinstance(module, nn.Module):
            raise OptionError(f"module must be a torch module, not a {type(module).__name__}.")
        module, self._ranks = ranks_of(module, distributed)
        self._module, self._loss, self._clip_norm = module, as_module(loss), float(max_grad_norm)
        self._units = data if isinstance(data, Units) else Units(data)
        self._batching = Batching(self._units.count, batch_size, poisson=True)
        planned = (
            whole_number("steps", steps)
            if epochs is None
            else whole_number("epochs", epochs) * self._batching.steps
        )
        self._fit_to_module()
        own = {id(parameter) for parameter in module.parameters()}
        if any(p.requires_grad and id(p) not in own for p in self._loss.parameters()):
            warn(
                "The loss has parameters, which get no gradient. "
                "To train them, move them into the model."
            )
        self._noise = Noise(cryptographic=use_csprng)
        self._terms: dict[str, Any] = {
            "unit": self._units.name,
            "delta": delta,
            "accountant": accountant,
            "cap": None if max_budget is None else Budget.parse(max_budget, "max_budget"),
        }
        plan = {"rate": self._batching.rate, "steps": planned, "epsilon": epsilon}
        plan["noise_multiplier"] = noise_multiplier
        if self._ranks.shard.world > 1:
            shapes = [(p.shape, p.requires_grad) for p in module.parameters()]
            more = {"data": self._units.digest(), "model": shapes, "max_grad_norm": max_grad_norm}
            self._ranks.agree(self._terms | plan | more)
        self._ledger = self._ranks.each(lambda: self._open(ledger))
        self._plan, self._accountant = plan, self._begin(run, plan)
        self._ranks.share_weights()
        # A seed would replay the draws of an earlier run, which the accountant takes to be fresh.
        self._ignores_seed = self._accountant.has_history
        self._draws: Iterator[list[Group]] | None = None

    def _open(self, ledger: Ledger | str | os.PathLike[str] | None) -> Ledger:
        ledger = None if self._ranks.shard.rank else ledger
        return ledger if isinstance(ledger, Ledger) else Ledger(ledger)

    def _begin(self, run: str | None, plan: dict[str, Any]) -> RunAccountant:
        """The first rank enters a run in the ledger, and the others follow it in a copy."""

        def begin() -> RunAccountant:
            return RunAccountant(self._ledger, run=run, **self._terms, **plan)

        first = self._ranks.each(lambda: None if self._ranks.shard.rank else begin())
        known = first.run if first else "", entries_of(self._ledger)
        run, entries = self._ranks.from_first(known)
        if first is None:
            copy_into(self._ledger, entries)
        return self._ranks.each(lambda: first or begin())

    def _follow_first_rank(self) -> None:
        """Take up what it has loaded, and what other runs have added to its ledger."""
        if self._ranks.shard.world == 1:
            return
        own = self._accountant.run, entries_of(self._ledger)
        run, entries = self._ranks.from_first(own)

        def follow() -> None:
            if (run, entries) != own:
                copy_into(ledger := Ledger(None), entries)
                self._accountant = RunAccountant(ledger, run=run, **self._terms, **self._plan)
                self._ledger, self._ignores_seed, self._draws = ledger, True, None

        self._ranks.each(follow)
        self._ranks.share_weights()

    @property
    def noise_multiplier(self) -> float:
        """This is the noise's standard deviation, in units of `max_grad_norm`."""
        return self._accountant.noise_multiplier

    @property
    def steps_left(self) -> int:
        """This is the number of planned steps that have not been taken yet."""
        return self._accountant.steps_left

    def spent(self) -> Spent:
        """Return the `(epsilon, delta)` spent so far, the ledger's other runs included.

        Epsilon is an upper bound. The pair also has the attributes `epsilon`, `delta` and `unit`,
        which is `"row"` or `"person"`.
        """
        return self._accountant.spent()

    def state_dict(self) -> dict[str, Any]:
        """Return the run's plan and what it has spent, for `torch.save`.

        It holds no secret, and so nothing that would reveal a batch or its noise.
        """
        return self._accountant.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state` that `state_dict` returned, with the steps that its plan has left.

        A state with other settings is refused. Steps that were taken after it was saved are known
        only to a ledger, so without one, publish nothing of them.
        """
        self._accountant.load(state)
        self._ignores_seed, self._draws = True, None

    def evaluate(
        self, valid: Any, metric: Callable[[Any, Any], torch.Tensor], *, epsilon: float
    ) -> float:
        """Return a noisy mean of `metric` over the units of `valid`, and add its cost to `spent()`.

        Parameters
        ----------
        valid:
            A `TorchDataset`, or anything that one accepts. Its number of units is taken as public.
        metric:
            A function that is called as `metric(output, y)` on one row at a time, in eval mode. Its
            values must lie from 0 to 1. A person's rows are averaged, and `w` is not used.
        epsilon:
            What this figure alone costs, at the trainer's `delta`. It comes on top of the plan's
            epsilon, and counts towards `max_budget`.
        """
        if (units := Units(valid)).name != self._units.name:
            raise PrivacyError(
                f"The training data is protected per {self._units.name}, and valid per "
                f"{units.name}. Give both the same person."
            )
        self._follow_first_rank()
        ranks, total_of = self._ranks, MetricSum(self._sample_loss, metric, units)
        if ranks.shard.world > 1:
            ranks.agree({"valid": units.digest(), "epsilon": epsilon})
        budget = Budget(positive("epsilon", epsilon), self._terms["delta"])
        if (noise := 1 / mu_of(budget, 0)) > MAX_NOISE:
            raise OptionError(f"epsilon={epsilon:g} would leave nothing but noise. Raise it.")
        plan = {"rate": 1, "steps": 1, "epsilon": None, "noise_multiplier": noise}
        name = f"{self._accountant.run}/evaluation/{secrets.token_hex(8)}"
        ranks.each(self._begin(name, plan | {"kind": "evaluation"}).take_step)
        total = ranks.each(lambda: total_of(ranks.shard))
        if not ranks.shard.rank:
            total += int(rounded_gaussian(1, noise * GRID, GRID, KeyStream(secret_key()))[0])
        total = int(ranks.add_up([torch.tensor([total])])[0])
        return min(max(0.5 + total / GRID / units.count / 2, 0.0), 1.0)

    def gradients(self, steps: int | None = None) -> Iterator[int]:
        """Take private steps, and after each one yield how many this call has taken.

        Each step replaces the `.grad` of every trainable parameter by a noisy mean of clipped
        gradients. Call `optimizer.step()` in the loop, and neither `zero_grad` nor `backward`:
        an optimiser's step that follows either is refused.

        Parameters
        ----------
        steps:
            The most steps to take now. By default, all that the plan has left are taken.
        """
        self._follow_first_rank()
        wanted = self.steps_left if steps is None else whole_number("steps", steps, least=0)
        self._units.check_unchanged()
        vars(self._sample_loss).pop("generators", None)  # the model may hold others by now
        if steps != 0 and not self.steps_left:
            warn("The plan's steps are all taken, so no gradient follows.")
        return self._steps(wanted)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_guard": None}  # whose hooks belong to these very weights

    def _steps(self, wanted: int) -> Iterator[int]:
        for taken in range(1, wanted + 1):
            if not self.steps_left:
                break
            for name, gradient in self._step().items():
                self._sample_loss.trainable[name].grad = gradient
            self._guard = self._guard or LoopGuard(self._sample_loss.trainable.values())
            self._guard.arm()
            try:
                yield taken
            except GeneratorExit:
                if taken < wanted:  # a break, whereas `next(gradients(1))` goes on to its step
                    self._guard = None
                raise
            if self._guard:
                self._guard.release()

    def _step(self) -> dict[str, torch.Tensor]:
        noisy, trainable = self._ranks.each(self._own_share), self._sample_loss.trainable
        gradients = map(_laid_out_as, trainable.values(), self._ranks.add_up(noisy))
        return dict(zip(trainable, gradients, strict=True))

    def _own_share(self) -> list[torch.Tensor]:
        """The variances of the ranks' noises add up to that of one step."""
        if self._trainable() != self._fitted_to:  # layers were frozen, thawed, moved or hooked
            self._module.zero_grad()  # or the optimiser goes on applying a frozen one's gradient
            self._fit_to_module()
        self._accountant.take_step()
        groups = self._next_draw()
        rows = [(Rows.of(batch, self._device), self._units.owners(at)) for batch, at in groups]
        self._sample_loss.generators.make_secret()
        self._clipped_sum.on_error = self._on_error
        with secret_globals(device for _, device, _ in self._fitted_to), torch.enable_grad():
            totals = self._clipped_sum.of_units(rows)
        noise_std = self.noise_multiplier * self._clip_norm / math.sqrt(self._ranks.shard.world)
        size = self._batching.batch_size  # the expected size is public; the real one is not
        return [self._noise.add(totals[n], noise_std, size) for n in self._sample_loss.trainable]

    def _next_draw(self) -> list[Group]:
        size, draws, self._draws = self._batching.batch_size, self._draws, None
        draws = draws or self._units.draws(
            size, ignore_seed=self._ignores_seed, shard=self._ranks.shard
        )
        groups = next(draws)
        # After an error or the last step, the draws are let go, which stops the workers.
        self._draws = draws if self.steps_left else None
        return groups

    def _trainable(self) -> list[tuple[int, torch.device, bool]]:
        trainable = (p for p in self._module.parameters() if p.requires_grad)
        return [(id(p), p.device, bool(p._backward_hooks)) for p in trainable]

    def _fit_to_module(self) -> None:
        self._fitted_to = self._trainable()
        self._guard = None
        self._device = self._fitted_to[0][1] if self._fitted_to else torch.device("cpu")
        row = Rows.of(self._units.synthetic_row, self._device)
        with torch.enable_grad():
            self._sample_loss, trial = vet_model(self._module, self._loss, row.pick(slice(1)))
            self._clipped_sum: ClippedSum = fastest_exact(self._sample_loss, self._clip_norm, trial)


def _laid_out_as(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """A fused optimiser takes a gradient to have the strides of its parameter."""
    if parameter.stride() == gradient.stride():
        return gradient.to(parameter)
    return torch.empty_like(parameter).copy_(gradient)


def private_step(trainer: PrivateTrainer) -> dict[str, torch.Tensor]:
    """Take one step, and return its gradients by name instead of setting them."""
    return trainer._step()


def survive_errors(trainer: PrivateTrainer, on_error: OnError) -> None:
    """Count a unit on which the model raises as zero, since a failed step would give it away."""
    trainer._on_error = on_error


def accountant_of(trainer: PrivateTrainer) -> RunAccountant:
    return trainer._accountant

"""`InspectingServer`: check the clients, train, and keep every finished round."""

import asyncio
import copy
import functools
from typing import Any, Literal

from declearn import messaging
from declearn.aggregator import AveragingAggregator
from declearn.dataset import DataSpecs
from declearn.main.config import FLRunConfig

from ...errors import (
    OWN_ERRORS,
    FederationError,
    OptionError,
    positive_number,
    printable,
    show,
    show_some,
    warn,
    whole_number,
)
from ...specs.compare import Report
from . import pooling
from .checkpoint import Round, members_of, writable_folder
from .connection import Connection
from .declearn_hooks import HookedServer, Replies
from .inspection import Inspection
from .journal import Journal
from .metrics import losses_per_row
from .protocol import CoarseGreeting, Greeting
from .registry import ClientRegistry

WEIGHTINGS = ("steps", "size")
_LONGEST_CLIENT_ERROR = 2000


class InspectingServer(HookedServer):
    """A declearn `FederatedServer` that checks its clients' data before it trains.

    It compares the clients' specs as `compare_specs` does. If they do not fit, or if a client later
    reports an error, it tells every client why and raises a `RuntimeError`. Call `run(config)` to
    wait for the clients and train, as with any declearn server.

    Parameters
    ----------
    model, netwk, optim, metrics, client_sampler, secagg, logger:
        These are as in declearn's `FederatedServer`.
    checkpoint:
        This is as in `FederatedServer`. Each round is also saved there, and a new start goes on
        from the last one.
    details:
        If true, the server also asks for feature and class names, which declearn's own datasets
        cannot give. A `PrivateClient` then adds its target and its schema's fingerprint. `"all"`
        asks every client for those too, which one with an earlier release of this package cannot
        give.
    verbose:
        If true, the comparison is printed as well as logged.
    patience:
        The number of seconds that a client has for each reply, or to come back and give it.
    min_clients:
        The run goes on without the clients that are gone or silent, as long as this many reply.
    weighting:
        Each client's update is weighted by its `"steps"`, as declearn does, or by its `"size"`.

    Attributes
    ----------
    client_specs:
        This dict has each client's `DataSpecs` by name, once they have registered.
    history:
        This list has one dict for each round. docs/topics/federation.md describes its keys.

    Examples
    --------
    >>> from declearn.model.torch import TorchModel
    >>> model = TorchModel(torch.nn.Linear(4, 2), torch.nn.CrossEntropyLoss())
    >>> network = {"protocol": "websockets", "host": "127.0.0.1", "port": 8765}
    >>> server = dt.InspectingServer(model, network, {"client_opt": {"lrate": 0.1}}, patience=600)
    >>> server.history  # server.run(config) would now wait for clients, and fill it
    []
    """

    def __init__(
        self,
        model: Any,
        netwk: Any,
        optim: Any,
        metrics: Any = None,
        client_sampler: Any = None,
        secagg: Any = None,
        checkpoint: Any = None,
        logger: Any = None,
        *,
        details: bool | Literal["all"] = False,
        verbose: bool = True,
        patience: float | None = None,
        min_clients: int | None = None,
        weighting: Literal["steps", "size"] = "steps",
    ) -> None:
        super().__init__(model, netwk, optim, metrics, client_sampler, secagg, checkpoint, logger)
        self.client_specs: dict[str, DataSpecs] = {}
        self.history: list[Round] = []
        self._details, self._verbose = details, verbose
        self._patience = None if patience is None else positive_number("patience", patience)
        self._min_clients = (
            None if min_clients is None else whole_number("min_clients", min_clients)
        )
        # Masks, groups' weights and Scaffold's states add up only over all of the clients.
        is_joint = self.secagg is not None or self.fairness is not None
        self._needs_all = is_joint or any(module.aux_name for module in self.optim.modules)
        if self._needs_all and min_clients:
            warn("min_clients has no effect: secure aggregation, fairness and Scaffold need all.")
        self._by_size = check_weighting(weighting) == "size"
        if self._by_size and (is_joint or type(self.aggrg) is not AveragingAggregator):
            raise OptionError(
                'weighting="size" needs plain averaging, without secure aggregation or fairness.'
            )

    async def async_run(self, config: FLRunConfig) -> None:
        """Do what `run(config)` does, in an event loop that is already running.

        `config` is declearn's `FLRunConfig`.
        """
        self._config = config
        members = members_of(writable_folder(self.ckptr.folder)) if self.ckptr else []
        may_lose = bool(self._patience or self._min_clients) and not self._needs_all
        self.netwk.handler = self._registry = ClientRegistry(
            self._patience, self._min_clients, may_lose
        )
        self._registry.returning = len(members)
        async with self.netwk:
            try:
                await self.initialization(config)
                self._registry.is_setting_up = False
                await self._run_rounds(config)
                await self.stop_training(len(self.history))
            except BaseException as error:
                self.logger.error("The run ends: %r", error)
                await self._registry.hang_up(_for_the_clients(error))
                raise
            await self._registry.hang_up("The run is over.")

    async def _inspect_clients(self) -> None:
        inspection = Inspection(self.model, self._config.training, self._details)
        query = inspection.query().serialize()
        self._registry.request(self._registry.states, lambda _: query)
        report = inspection.judge(await self._registry.replies(self._registry.states))
        self.client_specs, self._ours = dict(report.specs), set(inspection.ours)
        # Encrypted replies must all have one length, so one older client decides for all.
        is_coarse = self.secagg is not None and 1 not in inspection.ours.values()
        self._greet = CoarseGreeting if is_coarse else Greeting
        self._show(report)
        if report.problems:
            raise FederationError(
                "The run is cancelled before training. " + " ".join(report.problems)
            )
        # Only now, since a model may need the specs to have any weights.
        self._journal = Journal(self.model, self.optim, self.c_opt, self._config, self.ckptr)
        self.history = self._journal.history
        self._recall_losses(self._journal.losses)
        for name in self._ours:
            self._registry.notify(name, functools.partial(self._greeting, name))
        self._losses_per_row = losses_per_row(self.model, next(iter(report.specs.values())))
        stock = self.client_specs.keys() - self._ours
        if stock & set(self._journal.members) and self._config.privacy:
            warn(
                f"The clients {show_some(sorted(stock))} do not know that this run goes on from a "
                "checkpoint, so their accounting may leave out a round that they train twice."
            )

    def _greeting(self, name: str, _: Connection) -> bytes:
        # Encrypted replies must all hold the same metrics.
        wants_metrics = self.secagg is None or self._ours == self._registry.client_names
        is_returning = name in self._journal.members
        return self._greet(self._journal.run, is_returning, wants_metrics).serialize()

    def _show(self, report: Report) -> None:
        self.logger.info("The clients' specs:\n%s", report)
        if self._verbose:
            print(report, flush=True)

    async def _run_rounds(self, config: FLRunConfig) -> None:
        everyone, journal = self._registry.client_names, self._journal
        journal.admit(everyone)
        self.client_sampler.init_clients(everyone)
        if self.ckptr and not self.history:
            self.ckptr.checkpoint(self.model, self.optim, first_call=True)
        await self._evaluate_once()
        while journal.wants_another_round():
            sampled = self.client_sampler.run()
            await self.fairness_round(len(self.history), config.fairness, everyone)
            await self.training_round(len(self.history) + 1, config.training, sampled)
            if not journal.add_round(self._trained):
                warn(divergence(self.history[-1], self.c_opt.lrate))
                return
            await self._evaluate_once()
        if self.ckptr:
            await self._evaluate_once(force_run=True)
            await self.fairness_round(len(self.history), config.fairness, everyone, force_run=True)

    async def _evaluate_once(self, force_run: bool = False) -> None:
        if self.history and self.history[-1]["loss"] is None:
            clients = self._registry.client_names
            await self.evaluation_round(
                len(self.history), self._config.evaluate, clients, force_run
            )

    async def training_round(self, round_i: int, train_cfg: Any, clients: set[str]) -> None:
        """Have `clients` train round `round_i` by `train_cfg`. `run` calls this for each round."""
        self._trained = sorted(clients)
        await super().training_round(round_i, train_cfg, clients)
        for state in self._registry.states.values():
            state.connection.has_weights = False

    def _request(self, message: Any, clients: set[str]) -> None:
        @functools.cache
        def serialized(with_weights: bool) -> bytes:
            sent = copy.copy(message)
            sent.weights = self.model.get_weights(trainable=True) if with_weights else None
            return bytes(sent.serialize())

        def content(connection: Connection) -> bytes:
            had_weights, connection.has_weights = connection.has_weights, True
            return serialized(not had_weights)

        self._registry.request(clients, content)

    async def _replies(self, clients: set[str], kind: type, stage: str) -> Replies:
        replies, failures = {}, []
        for name, content in (await self._registry.replies(clients)).items():
            reply: Any = messaging.SerializedMessage.from_bin_message(content).deserialize()
            if isinstance(reply, kind):
                replies[name] = reply
            else:
                said = getattr(reply, "message", f"it sent a {type(reply).__name__}")
                failures.append(f"{show(name)}: {printable(str(said)[:_LONGEST_CLIENT_ERROR])}")
        if failures:
            raise FederationError(f"{stage.capitalize()} failed for " + "; ".join(failures))
        self._replied = list(replies)
        return replies

    def _to_average(self, replies: Replies) -> Replies:
        """Leave out the clients that took no step, because redone rounds used their budget up."""
        replies = {name: reply for name, reply in replies.items() if reply.n_steps}
        if self.secagg is None or not replies:
            self._trained = list(replies)
        if not self._by_size:
            return replies
        sizes = {name: specs.n_samples for name, specs in self.client_specs.items()}
        return pooling.weighted_by_size(replies, sizes)

    def _to_pool(self, replies: Replies) -> Replies:
        if self.secagg:
            replies = pooling.decrypted(replies, self.secagg, len(self._replied))
        self._pooled_metrics = pooling.pooled_metrics(replies)
        self._all_share = all(reply.metrics for reply in replies.values())
        ours = set(replies) if self.secagg and self._ours else self._ours
        size = self._config.evaluate.batch_size
        return {
            name: pooling.with_true_loss(reply, size, self._losses_per_row, name not in ours)
            for name, reply in replies.items()
        }

    def _pooled(self, loss: float, metrics: dict[str, Any]) -> None:
        pooled = pooling.from_declearn(metrics if self._all_share else {}) | self._pooled_metrics
        self._journal.add_evaluation(float(loss), pooled, self._replied)

    async def stop_training(self, rounds: int) -> None:
        """Send the clients the weights of the lowest held-out loss, and wait until they arrive.

        `run` calls this at its end, with the number of finished `rounds`.
        """
        weights, loss = self._journal.finish()
        if self.ckptr:
            self.ckptr.save_model(self.model, timestamp="best")
        message = messaging.StopTraining(weights, loss, rounds).serialize()
        if missed := await self._registry.say_last(message):
            warn(f"The run is over, but the final weights did not reach {show_some(missed)}.")


def check_weighting(weighting: str) -> str:
    if weighting not in WEIGHTINGS:
        raise OptionError(
            f"weighting must be one of {show_some(WEIGHTINGS)}, not {show(weighting)}."
        )
    return weighting


def divergence(last: Round, learning_rate: float) -> str:
    return (
        f"The held-out loss is {last['loss']} in round {last['round']}. Lower the learning rate "
        f"from {learning_rate:g}, or look for NaN and huge values in the data."
    )


def _for_the_clients(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError | KeyboardInterrupt):
        return "The server was interrupted."
    if isinstance(error, OWN_ERRORS):
        return str(error)
    return f"The server failed: {error!r}"

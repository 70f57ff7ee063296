"""`PrivateClient`: a declearn client that trains with DP-SGD, or not at all."""

import os
import secrets
from collections.abc import Sequence
from typing import Any

from declearn import messaging
from declearn.dataset import Dataset, DataSpecs
from declearn.fairness.api import FairnessDataset

from ...dataset import TorchDataset
from ...errors import PrivacyError
from ...privacy.core.accounting import Budget
from ...privacy.core.ledger import Ledger, has_run
from ...privacy.sgd.overlap import refuse_shared
from ...privacy.sgd.units import Units
from .client import SECONDS_FOR_THE_SERVER, Client
from .private_manager import PrivateTrainingManager, for_the_server


class PrivateClient(Client):
    """A declearn `FederatedClient` that runs standard DP-SGD for an unmodified server.

    It takes the steps of `PrivateTrainer`, so all the updates that it sends in a run are together
    (epsilon, delta)-differentially private at the budget in the server's `privacy` section, for
    adding or removing one unit of `train_data` (Abadi et al., 2016, arXiv 1607.00133). It refuses a
    run that would release something about `train_data` outside that budget, and tells both sides
    why. The data's specs, such as its size, and the metrics of `valid_data` are sent without noise.
    docs/topics/privacy.md lists what else is not covered.

    Call `run()` to join the server and train, as with any declearn client.

    Parameters
    ----------
    netwk, checkpoint, secagg, share_metrics, logger, verbose:
        These are as in declearn's `FederatedClient`.
    train_data:
        A `TorchDataset` of the records to protect. The unit is a person if it has `person`, and
        otherwise a row.
    valid_data:
        The records on which the model is measured. They must share no row and no person with
        `train_data`.
    max_budget:
        The most `(epsilon, delta)` that this site will spend, whatever the server asks for.
    ledger:
        A path or a `Ledger`, in which spending is recorded before it happens. `max_budget` then
        holds across restarts and runs, and a new process can rejoin a run.
    reconnect:
        The number of seconds for which to try a lost server again.
    patience:
        The number of seconds after which a server that gives no sign of life counts as lost.

    Attributes
    ----------
    trainmanager:
        Once a run has begun, its `get_privacy_spent()` returns `(epsilon, delta)`, and its
        `get_noise_multiplier()` returns the noise in units of the clipping norm.

    Examples
    --------
    >>> rows = dt.Pipe({"x": torch.randn(500, 4), "y": torch.arange(500) % 2})
    >>> train, valid = (dt.TorchDataset(part, y="y") for part in rows.split([0.8, 0.2]))
    >>> network = {"protocol": "websockets", "server_uri": "ws://127.0.0.1:8765", "name": "lyon"}
    >>> client = dt.PrivateClient(network, train, valid, max_budget=(3, 1e-5), ledger="lyon.json")
    >>> client.train_data.get_data_specs().n_samples  # client.run() would now join the server
    400
    """

    def __init__(
        self,
        netwk: Any,
        train_data: TorchDataset,
        valid_data: Dataset,
        checkpoint: Any = None,
        secagg: Any = None,
        share_metrics: bool = True,
        logger: Any = None,
        verbose: bool = True,
        *,
        max_budget: Sequence[float] | None = None,
        ledger: Ledger | str | os.PathLike[str] | None = None,
        reconnect: float = 0,
        patience: float = SECONDS_FOR_THE_SERVER,
    ) -> None:
        if isinstance(train_data, FairnessDataset):
            raise PrivacyError(
                "A FairnessDataset releases each group's exact count and metrics, outside the "
                "privacy budget. Pass a TorchDataset, or train without privacy with declearn's "
                "FederatedClient."
            )
        if not isinstance(train_data, TorchDataset):
            raise TypeError(
                "train_data must be a declearn_torchdata.TorchDataset, whose Poisson sampling is "
                "the one that the accountant assumes."
            )
        refuse_shared(train_data, valid_data)
        self._units = Units(train_data)
        self._max_budget = None if max_budget is None else Budget.parse(max_budget, "max_budget")
        self._ledger = ledger if isinstance(ledger, Ledger) else Ledger(ledger)
        arguments = (
            netwk,
            train_data,
            valid_data,
            checkpoint,
            secagg,
            share_metrics,
            logger,
            verbose,
        )
        super().__init__(*arguments, reconnect=reconnect, patience=patience)
        self._run: str | None = None
        self._unnamed_run: str | None = None
        self._spent_on: str | None = None

    async def async_run(self) -> None:
        """Do what `run()` does, in an event loop that is already running."""
        self._unnamed_run, self._spent_on = secrets.token_hex(8), None
        await super().async_run()

    def _specs(self) -> DataSpecs:
        return self._units.data.get_data_specs()  # which reads rows apart

    async def _vet(self, received: Any) -> None:
        if issubclass(received.message_cls, messaging.InitRequest):
            try:
                _check_request(received.deserialize())
            except Exception as error:
                await self.netwk.send_message(messaging.Error(for_the_server(error)))
                raise

    def make_private(self, message: messaging.PrivacyRequest) -> None:
        """Set up DP-SGD by the server's `message`, ignoring its noise seed. `run` calls this."""
        try:
            self.trainmanager = self._private_manager(message)
        except Exception as error:
            self._failure = error
            if isinstance(error, PrivacyError):
                raise
            raise PrivacyError(for_the_server(error)) from error  # declearn sends its repr

    def _private_manager(self, request: messaging.PrivacyRequest) -> PrivateTrainingManager:
        assert self.trainmanager is not None
        greeting = self._link.greeting if self._link else None
        # One name in the ledger is one budget, however often either side starts again.
        self._run = f"{greeting.run}/{self.netwk.name}" if greeting else self._unnamed_run
        if self._spent_on not in (None, self._run):
            raise PrivacyError(
                "The server came back with another run, which would spend a second budget. Start "
                "it with the checkpoint folder that it had."
            )
        if greeting and greeting.is_returning and not has_run(self._ledger, self._run):
            raise PrivacyError(
                "This site has taken part in this run, but has no record of what it spent. Pass "
                "the ledger that it had, or give the server a new checkpoint folder."
            )
        parts = self.trainmanager, request, self._units, self._max_budget, self._ledger
        return PrivateTrainingManager(*parts, run=self._run, may_idle=greeting is not None)

    async def training_round(self, message: messaging.TrainRequest) -> None:
        """Take the private steps that the server's `message` asks for. `run` calls this."""
        if not isinstance(self.trainmanager, PrivateTrainingManager):
            raise PrivacyError("The server asked for training before privacy was set up.")
        self._spent_on = self._run
        await super().training_round(message)


def _check_request(request: messaging.InitRequest) -> None:
    if not request.dpsgd:
        raise PrivacyError(
            "The server's configuration has no privacy section, and this client trains only with "
            "differential privacy."
        )
    if request.fairness:
        raise PrivacyError(
            "Fairness rounds release group counts and metrics of the training data, outside the "
            "privacy budget. Remove the server's fairness section."
        )

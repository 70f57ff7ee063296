"""`PrivateClient`: a declearn client that trains with DP-SGD, or not at all."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from declearn import messaging
from declearn.dataset import Dataset
from declearn.main import FederatedClient

from ..dataset import TorchDataset
from ..errors import PrivacyError, printable
from ..specs.model import SCHEMA_FIELDS
from .accounting import Budget
from .ledger import Ledger
from .manager import PrivateTrainingManager, for_the_server
from .overlap import refuse_shared
from .units import Units


class PrivateClient(FederatedClient):
    """A `FederatedClient` that runs standard DP-SGD for an unmodified declearn server.

    It refuses, telling both sides why, any run that would release something about `train_data`
    outside the budget. docs/privacy.md states the guarantee.

    Parameters
    ----------
    netwk, checkpoint, secagg, share_metrics, logger, verbose:
        As in `FederatedClient`.
    train_data:
        The records to protect: each person if it has `person`, and otherwise each row.
    valid_data:
        Other records. Their metrics go to the server without noise.
    max_budget:
        The most `(epsilon, delta)` that this site will spend.
    ledger:
        A file in which spending is recorded before it happens, so that `max_budget` holds across
        restarts and runs.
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
    ) -> None:
        if not isinstance(train_data, TorchDataset):
            raise TypeError(
                "train_data must be a declearn_torchdata.TorchDataset, whose Poisson sampling is "
                "the one that the accountant assumes."
            )
        refuse_shared(train_data, valid_data)
        self._units = Units(train_data)
        self._max_budget = None if max_budget is None else Budget.parse(max_budget, "max_budget")
        self._ledger = ledger if isinstance(ledger, Ledger) else Ledger(ledger)
        super().__init__(
            netwk, train_data, valid_data, checkpoint, secagg, share_metrics, logger, verbose
        )
        self._failure: Exception | None = None

    async def initialize(self) -> None:
        """Take the server's instructions, and refuse those that are not private."""
        network, self._failure = self.netwk, None
        self.netwk = screen = _Screen(network)  # type: ignore[assignment]
        try:
            await super().initialize()
        except Exception as error:
            self.logger.error("Set-up failed: %s", self._failure or error)
            if screen.sent_error:
                # The server answers an error by cancelling, and waits until that is collected.
                with contextlib.suppress(Exception):
                    await network.recv_message()
            if self._failure is not None:
                raise self._failure from self._failure.__cause__
            raise
        finally:
            self.netwk = network

    async def _collect_and_send_metadata(self, message: messaging.MetadataQuery) -> None:
        """A server cannot tell who knows the newer details, so give them with the older ones."""
        if "feature_names" in message.fields:
            message = messaging.MetadataQuery([*message.fields, *SCHEMA_FIELDS])
        given, self.train_data = self.train_data, self._units.data  # which reads rows apart
        try:
            await super()._collect_and_send_metadata(message)
        finally:
            self.train_data = given

    def make_private(self, message: messaging.PrivacyRequest) -> None:
        """Install the DP-SGD step. The server's noise seed is ignored."""
        assert self.trainmanager is not None
        try:
            self.trainmanager = PrivateTrainingManager(
                self.trainmanager, message, self._units, self._max_budget, self._ledger
            )
        except Exception as error:
            self._failure = error
            if isinstance(error, PrivacyError):
                raise
            raise PrivacyError(for_the_server(error)) from error  # declearn sends its repr

    async def training_round(self, message: messaging.TrainRequest) -> None:
        if not isinstance(self.trainmanager, PrivateTrainingManager):
            raise PrivacyError("The server asked for training before privacy was set up.")
        await super().training_round(message)

    async def cancel_training(self, message: messaging.CancelTraining) -> None:
        try:
            await super().cancel_training(message)
        except RuntimeError as error:
            # The server was told little, so show this site the real cause.
            if failure := getattr(self.trainmanager, "failure", None):
                raise RuntimeError(f"{error}\nThe cause at this site: {failure}") from failure
            raise


class _Screen:
    """Stands in for the network during set-up, where declearn offers no hook for a refusal."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self.sent_error = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    async def send_message(self, message: messaging.Message) -> None:
        self.sent_error = isinstance(message, messaging.Error)
        await self._network.send_message(message)

    async def recv_message(self, timeout: float | None = None) -> Any:
        received = await self._network.recv_message(timeout)
        if issubclass(received.message_cls, messaging.CancelTraining):
            reason = printable(str(received.deserialize().reason))
            raise RuntimeError(f"Training was cancelled by the server: {reason}")
        if issubclass(received.message_cls, messaging.InitRequest):
            try:
                _check_request(received.deserialize())
            except Exception as error:
                await self.send_message(messaging.Error(for_the_server(error)))
                raise
        return received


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

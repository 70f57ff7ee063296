"""A declearn client that ends when its server does, or waits for it to come back."""

import asyncio
import contextlib
import dataclasses
from typing import Any

from declearn import messaging
from declearn.dataset import DataSpecs
from declearn.model.torch import TorchModel

from ...errors import FederationError, OptionError, positive_number, show
from ...specs.description import SCHEMA_FIELDS
from ...websocket import ServerLostError
from .checkpoint import writable_folder
from .declearn_hooks import HookedClient
from .link import HungUp, Link
from .manager import Manager
from .protocol import ANNOUNCEMENT, VERSION

SECONDS_FOR_THE_SERVER = 600
_SECONDS_FOR_A_FIRST_JOIN = 10


class Client(HookedClient):
    """The base of `PrivateClient`, and the client of a simulation without privacy."""

    def __init__(
        self,
        *arguments: Any,
        reconnect: float = 0,
        patience: float = SECONDS_FOR_THE_SERVER,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self._reconnect = reconnect and positive_number("reconnect", reconnect)
        self._patience = positive_number("patience", patience)
        self._link: Link | None = None
        self._failure: Exception | None = None

    async def async_run(self) -> None:
        if self.ckptr:
            writable_folder(self.ckptr.folder)
        network, seconds = self.netwk, max(self._reconnect, _SECONDS_FOR_A_FIRST_JOIN)
        try:
            while True:
                self._link, self._failure = Link(network, self._patience, self._vet), None
                self.netwk = self._link  # type: ignore[assignment]
                if not await self._take_part(self._link, seconds):
                    return
                seconds = self._reconnect
        finally:
            self.netwk, self._link = network, None

    async def _take_part(self, link: Link, seconds_to_join: float) -> bool:
        """Serve one connection, and return whether to try another."""
        has_joined = False
        try:
            await link.join(seconds_to_join)
            has_joined = True
            await self._serve(link)
        except (asyncio.CancelledError, KeyboardInterrupt):
            await link.leave("it was interrupted")
            raise
        except Exception as error:
            cause = self._failure or link.failure or error
            await link.leave("it failed" if cause is not link.failure else "it lost the server")
            if isinstance(cause, ServerLostError) and has_joined and self._reconnect:
                self.logger.warning("%s Trying again.", cause)
                return True
            if cause is error:
                raise
            raise cause from cause.__cause__
        await link.stop()
        return False

    async def _serve(self, link: Link) -> None:
        try:
            await self.initialize()
            self._prepare_rounds()
            while not await self.handle_message(await link.recv_message()):
                pass
        except HungUp:
            await link.explain_closure()
        except Exception:
            if link.sent_error and not link.failure:
                # A stock server answers an error by cancelling, and waits until that is collected.
                with contextlib.suppress(FederationError):
                    await link.recv_message()
                link.failure = None
            raise

    async def _vet(self, received: Any) -> None:
        """See each message before declearn does."""

    def _specs(self) -> DataSpecs:
        return self.train_data.get_data_specs()

    async def _send_specs(self, fields: list[str]) -> None:
        specs = dataclasses.asdict(self._specs())
        if unknown := sorted(set(fields) - set(specs)):
            reason = f"The server asks for undefined fields of the specs: {show(unknown)}."
            await self.netwk.send_message(messaging.Error(reason))
            raise OptionError(reason)
        # A server cannot tell who knows the newer details, so give them with the older ones.
        unasked = [f for f in SCHEMA_FIELDS if f in specs] if "feature_names" in fields else []
        answer = {field: specs[field] for field in [*fields, *unasked]} | {ANNOUNCEMENT: VERSION}
        await self.netwk.send_message(messaging.MetadataReply(answer))

    def _prepare_rounds(self) -> None:
        assert self._link and self.trainmanager
        manager = self.trainmanager
        if not isinstance(manager, Manager):
            assert isinstance(manager.model, TorchModel)
            self.trainmanager = manager = Manager(manager, manager.train_data)
        manager.between_steps, manager.on_failure = self._link.check, self._round_failed
        if self._link.greeting and self._link.greeting.wants_figures:
            manager.add_metrics(self._link.greeting.score_bins)

    def _round_failed(self, error: Exception) -> None:
        self._failure = FederationError(f"A round failed. The cause at this site: {error}")
        self._failure.__cause__ = error

    async def stop_training(self, message: messaging.StopTraining) -> None:
        """Keep the final weights in `trainmanager.model`, with or without a checkpoint."""
        assert self.trainmanager
        self.trainmanager.model.set_weights(message.weights, trainable=True)
        await super().stop_training(message)

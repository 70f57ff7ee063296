"""`InspectingServer`: compare the clients' specs before any training."""

import asyncio
import dataclasses
from collections.abc import Collection
from typing import Any, Literal

from declearn import messaging
from declearn.dataset import DataSpecs
from declearn.main import FederatedServer
from declearn.main.config import FLRunConfig
from declearn.main.utils import AggregationError, aggregate_clients_data_info

from ..errors import printable, show
from ..specs.compare import Report, compare_specs
from ..specs.model import BASIC_FIELDS, FIELDS, SCHEMA_FIELDS

_SECONDS_TO_DELIVER = 30
_SECONDS_IF_GONE = 1
_LONGEST_CLIENT_ERROR = 300


class InspectingServer(FederatedServer):
    """A `FederatedServer` that collects, shows and compares its clients' specs before training.

    On a problem it tells every client why, and raises a `RuntimeError`.

    Parameters
    ----------
    model, netwk, optim, metrics, client_sampler, secagg, checkpoint, logger:
        As in `FederatedServer`.
    details:
        Also ask for feature and class names, which declearn's own datasets cannot give. A
        `PrivateClient` then adds its target and its schema's fingerprint. `"all"` asks every client
        for those too, which one with an earlier release of this package cannot give.
    verbose:
        Print the report, besides logging it.

    Attributes
    ----------
    client_specs:
        Each client's `DataSpecs`, by name, once they have registered.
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
    ) -> None:
        super().__init__(model, netwk, optim, metrics, client_sampler, secagg, checkpoint, logger)
        self.client_specs: dict[str, DataSpecs] = {}
        self._details, self._verbose = details, verbose

    async def initialization(self, config: FLRunConfig) -> None:
        self._training = config.training
        await super().initialization(config)

    async def _require_and_process_data_info(self) -> None:
        """A client answers one query only, so ask for our fields and the model's together."""
        shown = FIELDS if self._details else BASIC_FIELDS
        # A client stops at a field that its release lacks. A PrivateClient adds these unasked.
        ours = [name for name in shown if name not in SCHEMA_FIELDS or self._details == "all"]
        needed = self.model.required_data_info
        await self.netwk.broadcast_message(messaging.MetadataQuery(sorted({*ours, *needed})))
        answers, failures = {}, {}
        for name, reply in sorted((await self.netwk.wait_for_messages()).items()):
            answer = self._read(reply)
            if isinstance(answer, dict):
                answers[name] = answer
            else:
                failures[name] = f"{show(name)} {answer}"
        report = compare_specs({n: {f: a.get(f) for f in shown} for n, a in answers.items()})
        self.client_specs = dict(report.specs)
        problems = [*failures.values(), *report.problems, *self._too_small(report)]
        if needed and not problems:
            try:
                data_info = {n: {f: a[f] for f in needed if f in a} for n, a in answers.items()}
                self.model.initialize(aggregate_clients_data_info(data_info, needed))
            except AggregationError as error:
                problems.append(f"The model cannot use the specs: {printable(str(error))}")
        self._show(dataclasses.replace(report, problems=problems))
        if problems:
            await self._stop(
                "The run is cancelled before training. " + " ".join(problems), failures
            )

    def _read(self, reply: Any) -> dict[str, Any] | str:
        """Return a client's specs, or what it did instead of sending them."""
        try:
            message = reply.deserialize()
        except Exception:
            message = None
        if isinstance(message, messaging.MetadataReply) and isinstance(message.data_info, dict):
            return message.data_info
        if not isinstance(message, messaging.Error):
            return "sent a reply that holds no specs."
        said = printable(str(message.message)[:_LONGEST_CLIENT_ERROR])
        if self._details and "undefined fields" in said:
            return (
                f"has a dataset that cannot give the names that details={self._details!r} asks "
                "for. Use this release's declearn_torchdata.TorchDataset there, or set "
                "details=False."
            )
        return f"could not give its specs: {said}"

    def _too_small(self, report: Report) -> list[str]:
        training = self._training
        least = training.batch_size if training.poisson or training.drop_remainder else 1
        return [
            f"{show(name)} has n_samples {specs.n_samples}, too few for batch_size "
            f"{training.batch_size}."
            for name, specs in report.specs.items()
            if specs.n_samples < least
        ]

    def _show(self, report: Report) -> None:
        self.logger.info("The clients' specs:\n%s", report)
        if self._verbose:
            print(report, flush=True)

    async def _stop(self, reason: str, failed: Collection[str]) -> None:
        # At this stage a stock client shows the text of an Error, and not of a CancelTraining.
        deliveries = [
            self.netwk.send_message(
                messaging.Error(reason),
                name,
                timeout=_SECONDS_IF_GONE if name in failed else _SECONDS_TO_DELIVER,
            )
            for name in self.netwk.client_names
        ]
        await asyncio.gather(*deliveries, return_exceptions=True)
        self.logger.error(reason)
        raise RuntimeError(reason)

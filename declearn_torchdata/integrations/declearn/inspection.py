"""Compare what the clients say of their data, before any training."""

import dataclasses
from typing import Any, Literal

from declearn import messaging
from declearn.main.config import TrainingConfig
from declearn.main.utils import AggregationError, aggregate_clients_data_info
from declearn.model.api import Model

from ...errors import printable, show
from ...specs.compare import Report, compare_specs
from ...specs.description import FIELDS, SCHEMA_FIELDS
from ...specs.model import BASIC_FIELDS
from .protocol import ANNOUNCEMENT

_LONGEST_CLIENT_ERROR = 300


@dataclasses.dataclass
class Inspection:
    """`ours` gathers the clients that announce our protocol, each with its version."""

    model: Model
    training: TrainingConfig
    details: bool | Literal["all"]
    ours: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def _shown(self) -> Any:
        return FIELDS if self.details else BASIC_FIELDS

    def query(self) -> messaging.MetadataQuery:
        """A client answers one query only, so ask for our fields and the model's together."""
        # A client stops at a field that its release lacks. Ours add these unasked.
        asked = [name for name in self._shown if name not in SCHEMA_FIELDS or self.details == "all"]
        return messaging.MetadataQuery(sorted({*asked, *self.model.required_data_info}))

    def judge(self, replies: dict[str, bytes]) -> Report:
        """Compare the replies. If they agree, give the model what it needs of them."""
        answers, failures = {}, []
        for name, reply in replies.items():
            answer = self._read(reply)
            if isinstance(answer, dict):
                answers[name] = answer
            else:
                failures.append(f"{show(name)} {answer}")
        self.ours = {name: a[ANNOUNCEMENT] for name, a in answers.items() if ANNOUNCEMENT in a}
        report = compare_specs({n: {f: a.get(f) for f in self._shown} for n, a in answers.items()})
        problems = [*failures, *report.problems, *self._too_small(report)]
        if (needed := self.model.required_data_info) and not problems:
            try:
                data_info = {n: {f: a[f] for f in needed if f in a} for n, a in answers.items()}
                self.model.initialize(aggregate_clients_data_info(data_info, needed))
            except AggregationError as error:
                problems.append(f"The model cannot use the specs: {printable(str(error))}")
        return dataclasses.replace(report, problems=problems)

    def _read(self, reply: bytes) -> dict[str, Any] | str:
        """Return a client's specs, or what it did instead of sending them."""
        try:
            message: Any = messaging.SerializedMessage.from_bin_message(reply).deserialize()
        except Exception:
            message = None
        if isinstance(message, messaging.MetadataReply) and isinstance(message.data_info, dict):
            return message.data_info
        if not isinstance(message, messaging.Error):
            return "sent a reply that holds no specs."
        said = printable(str(message.message)[:_LONGEST_CLIENT_ERROR])
        if self.details and "undefined fields" in said:
            return (
                f"has a dataset that cannot give the names that details={self.details!r} asks "
                "for. Use this release's declearn_torchdata.TorchDataset there, or set "
                "details=False."
            )
        return f"could not give its specs: {said}"

    def _too_small(self, report: Report) -> list[str]:
        training = self.training
        least = training.batch_size if training.poisson or training.drop_remainder else 1
        return [
            f"{show(name)} has n_samples {specs.n_samples}, too few for batch_size "
            f"{training.batch_size}."
            for name, specs in report.specs.items()
            if specs.n_samples < least
        ]

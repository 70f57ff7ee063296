"""A site in a study. All that it sends of its data, but the count of persons, is in its ledger."""

from functools import partial

import numpy as np

from ..errors import PrivacyError, printable
from ..integrations.declearn.private_manager import for_the_server
from ..integrations.declearn.protocol import RunCancelledError, ServerLostError
from ..privacy import statistics
from ..privacy.core.ledger import Ledger
from ..privacy.sgd.trainer import PrivateTrainer, survive_errors
from . import run_folder
from .allowance import Allowance, Plan
from .cohort import Cohort
from .evaluation import MAX_BINS, Evaluation
from .export import Export
from .file import Study
from .membership import Membership
from .messages import MAX_PERSONS, PROTOCOL, BadMessage, Message
from .outcome import Outcome
from .outputs import outputs_apart, warn_of_failure
from .party import Party
from .progress import RUN_BITS, run_name
from .sent_log import SentLog, end_of, name_of
from .server import summary
from .transport.client import Uplink
from .transport.credentials import SiteCredentials
from .transport.server import Say

_LEAST_SECONDS_TO_JOIN = 60  # a server takes a while to start, however short the patience is
_ROWS_AT_ONCE = 2**14


class Site:
    def __init__(self, membership: Membership, export: Export, say: Say) -> None:
        self._own, self._study, self._say = membership, membership.study, say
        folder, name = membership.credentials, membership.name
        self._credentials = SiteCredentials.load(folder, name) if folder else None
        self._ledger, self._party = Ledger(membership.ledger), Party(membership.study)
        self._cohort = Cohort(self._study, export, self._party.scaling.measuring)
        self._log = SentLog(membership.beside_ledger("sent.jsonl"))
        self._run = ""
        self._trainer: PrivateTrainer | None = None

    def run(self) -> None:
        """Take part until the model has arrived, joining again whenever the server is lost."""
        study, own, persons = self._study, self._own, len(self._cohort)
        hello = Message.of("hello", protocol=PROTOCOL, persons=persons, study=study.terms())
        self._say(f"{own.name} has {persons:,} {study.unit}s. That count is sent without noise.")
        seconds = max(study.patience, _LEAST_SECONDS_TO_JOIN)
        link = Uplink(own.server, own.name, self._credentials, study.patience, self._log, self._say)
        with link:
            while True:
                try:
                    return self._attend(link, link.join(hello, seconds))
                except ServerLostError as error:
                    self._say(f"{error} Trying again.")

    def _attend(self, link: Uplink, request: Message) -> None:
        try:
            link.send(self._set_up(request.expect("setup")))
            while (request := link.receive()).kind != "outcome":
                name = name_of(request, self._own.entry(self._run))
                link.send(self._log.reply_to(name) or self._answer(request), name)
            outcome = Outcome.read(request, self._party)
            history = outcome.save(self._out, self._party, self._plan, self._run)
        except (ServerLostError, RunCancelledError):
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, BadMessage) else for_the_server(error)
            link.send_last(Message.of("refusal", reason=reason))
            raise
        link.send_last(Message("done"), end_of(self._own.entry(self._run)))
        for line in summary(history, self._out):
            self._say(line)
        self._say(f"This study spent {self._spent()} per {self._study.unit}.")
        self._say(f"Every message that left this site is in {printable(str(self._log.path))}")

    def _set_up(self, request: Message) -> Message:
        study, run = self._study, run_name(request.count("run", 0, 2**RUN_BITS), self._study)
        if self._run not in ("", run):
            raise PrivacyError(
                "The server came back with another run, which would spend a second budget. Start "
                "it with the --out that it had."
            )
        had, persons = request.count("had", 0, MAX_PERSONS), len(self._cohort)
        if had not in (0, persons):
            raise PrivacyError(
                f"This site joined the run with {had} {study.unit}s, and now has {persons}. Go on "
                "with the export that it had."
            )
        if not self._run:
            self._own.check_history(self._ledger, self._log, run, has_joined=bool(had))
            self._out = self._own.out or self._own.ledger.with_name(f"{self._own.name}-{run}")
            run_folder.check_free(self._out, run)
            self._plan = Plan.of(study, _sizes(request, study))
            entry, cap = self._own.entry(run), self._own.cap
            self._allowance = Allowance(self._plan, persons, self._ledger, entry, cap)
            self._cohort.hold_out(self._own.split_key(run))
            self._run = run
        return Message.of("ready", epsilon=self._allowance.spent())

    def _answer(self, request: Message) -> Message:
        if (phase := request.kind) not in self._allowance.phases:
            raise BadMessage("The server asked for something that this study does not release.")
        if not self._allowance.spending[phase].steps_left:
            return Message.of("spent", epsilon=self._allowance.spent())
        if phase == "training":
            content = {"weights": self._train(request)}
        else:
            count = self._statistics if phase == "statistics" else self._counts
            content = {"sums": count(request)}
        if phase != "curve":
            number = f"Round {request.content.get('round')}/{self._study.rounds}"
            title = {"statistics": "Statistics", "training": number}.get(phase, "Evaluation")
            self._say(f"{title:12}  {self._spent()} of {self._study.epsilon:g} spent")
        return Message.of(phase, epsilon=self._allowance.spent(), **content)

    def _spent(self) -> str:
        return f"ε={self._allowance.spent():.2f}"

    def _statistics(self, request: Message) -> np.ndarray:
        scaling, estimate = self._party.scaling, self._party.read_estimate(request)
        request.count("stage", 0, scaling.stages - 1)  # refuses a stage that the plan lacks
        if self._party.fitted is not self._study:
            raise BadMessage("The server asked for statistics after it had fixed the schema.")
        chunks = (
            (scaling.contributions(estimate, x, y), rows_of_person)
            for x, y, rows_of_person in self._cohort.chunks(scaling.size)
        )
        return statistics.release(self._allowance.spending["statistics"], scaling.size, chunks)

    def _take_model(self, request: Message) -> None:
        if self._party.fit(self._party.read_estimate(request)):
            self._cohort.rescale(self._party.fitted.schema)
            self._trainer = None
        self._party.load(self._party.read_weights(request))

    def _train(self, request: Message) -> np.ndarray:
        number, recipe = request.count("round", 1, self._study.rounds), self._plan.recipe
        self._take_model(request)
        planned = self._allowance.phases["training"]
        self._trainer = self._trainer or PrivateTrainer(
            self._party.module.train(),
            self._party.loss,
            self._cohort.for_training(),
            batch_size=recipe.batch_size(len(self._cohort)),
            max_grad_norm=recipe.clip_norm,
            steps=planned.steps,
            noise_multiplier=planned.noise_multiplier,
            delta=self._study.delta,
            max_budget=self._allowance.cap,
            ledger=self._ledger,
            run=self._allowance.entry("training"),
            use_csprng=True,
        )
        survive_errors(self._trainer, warn_of_failure)
        recipe.train(self._party.module.train(), self._trainer, number)
        return self._party.weights()

    def _counts(self, request: Message) -> np.ndarray:
        self._take_model(request)
        phase, evaluation = request.kind, Evaluation(self._party.fitted, self._plan.persons)
        if phase == "histogram":
            edges = request.numbers("edges", request.count("bins", 2, MAX_BINS) - 1)
            size, count = (
                evaluation.histogram_size(edges),
                partial(evaluation.histogram, edges=edges),
            )
        else:
            size, count = (
                evaluation.score_size,
                partial(evaluation.scores, cap=float(request.numbers("cap"))),
            )
        inputs, y = self._cohort.draw(evaluation.rate(phase), held_out=phase != "curve")
        outputs = outputs_apart(self._party.module, inputs)
        parts = zip(outputs.split(_ROWS_AT_ONCE), y.split(_ROWS_AT_ONCE), strict=True)
        chunks = ((count(*part), 1) for part in parts)
        return statistics.release(self._allowance.spending[phase], size, chunks)


def _sizes(request: Message, study: Study) -> list[int]:
    listed = request.content.get("sizes")
    count = min(max(len(listed), 1), len(study.sites)) if isinstance(listed, list) else 1
    return request.numbers("sizes", count).clip(1, MAX_PERSONS).astype(int).tolist()

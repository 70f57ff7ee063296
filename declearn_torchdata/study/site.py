"""A site in a study. It checks each request, has its curator answer, and logs what leaves."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import printable, warn
from ..privacy.core.budget import Code, Refusal, StudyBudget, close
from ..privacy.core.curator import Curator
from ..privacy.core.ledger import Ledger, entries_of
from ..privacy.core.rows import Cohort
from ..privacy.core.sums import GRID
from . import run_folder, version_1
from .definition import SITE
from .export import Export, encode
from .messages import BadMessage, End, LocalSteps, Release, Reply, Request, decode
from .messages import encode as to_bytes
from .report.page import summary
from .run import run_of, save_run
from .sent_log import SentLog
from .site_config import SiteConfig
from .transport import Say


class Site:
    """Once `is_over`, it answers no more, and `error` is what stopped it, if anything did."""

    def __init__(self, config: SiteConfig, export: Export, say: Say = lambda _: None) -> None:
        self._config, self._study, self._say = config, config.study, say
        self._ledger, self._own_model, outputs = Ledger(config.ledger), None, None
        columns, persons, ids, kept, stages = encode(self._study.schema, export)
        columns[SITE] = np.full(len(kept), self._study.sites.index(config.name), np.int32)
        if any(map(self._study.factory_of, self._study.analyses)):
            from .held_models import HeldModels  # late, since DP-SGD is slow to import

            held = HeldModels(self._study, columns)
            self._own_model, outputs = held.own, held.outputs
        self._cohort = Cohort(columns, persons, ids, outputs, stages)
        log = config.beside_ledger("sent.jsonl")
        self.log = SentLog(log, config.server) if log else None
        self.is_over = False
        self.error: Exception | None = None
        self._number: int | None = None
        self._run, self._digest, self._title, self._tag = "", b"", "", ""
        self._budget: StudyBudget | None = None
        say(f"{config.name} has {len(self._cohort):,} {self._study.unit}s (shown here only).")

    def handle(self, content: bytes) -> bytes:
        """The same request, made twice in a row, gets the same reply for one charge."""
        if self.is_over:
            return to_bytes(Reply(refusal=Code.ENDED))
        name = None
        try:
            self._note_run(request := decode(content, Request))
            name = f"{self._config.entry(self._run)}/{hashlib.sha256(content).hexdigest()[:32]}"
            values, logged = self._answer(request, name)
            reply = Reply(self._left(), values, tag=self._tag)
        except Exception as error:
            code = Code.BAD_REQUEST if isinstance(error, BadMessage) else Code.FAILED
            code = error.code if isinstance(error, Refusal) else code
            if code != Code.SPENT:
                self.is_over, self.error = True, error
            logged = {"kind": "refusal", "code": code}
            reply = Reply(self._left() if code == Code.SPENT else 0, None, code)
        if self.log:
            logged |= {"left": reply.left} | ({"tag": reply.tag} if reply.tag else {})
            self.log.add({key: _plain(value) for key, value in logged.items()}, name)
        return to_bytes(reply)

    @contextlib.contextmanager
    def taking_part(self) -> Iterator[None]:
        """Raise what stopped the site. A run that has spent nothing keeps no reservation."""
        try:
            yield
        finally:
            if self._budget and not self._budget.account.used:
                close(self._ledger, self._budget.run)
            if self.error:
                raise self.error

    def _note_run(self, request: Request) -> None:
        if self._number is None:
            self._number, self._run = request.run, self._study.run_name(request.run)
            self._digest = self._study.run_digest(request.run)
        if request.run != self._number:
            raise Refusal(
                Code.UNFINISHED_RUN,
                "The server came back with another run, which would spend a second budget. Start "
                "it with the --out that it had.",
            )

    def _answer(self, request: Request, name: str) -> tuple[np.ndarray | None, dict[str, Any]]:
        """Return the reply's numbers, and the reply as the log shows it."""
        if isinstance(body := request.body, End):
            self._end(body)
            return None, {"kind": "done"}
        if self._budget is None:
            self._admit(request.has_joined)
        if request.title != self._title:
            self._show_progress(request.title)
        if isinstance(body, Release):
            return self._release(body, name)
        if isinstance(body, LocalSteps):
            weights = self._train(body, name)
            return weights, {"kind": body.kind, "round": body.round, "weights": weights}
        return None, {"kind": "ready"}

    def _release(self, body: Release, name: str) -> tuple[np.ndarray, dict[str, Any]]:
        logged = {"kind": body.query.kind, **vars(body.step)}
        if body.roster is None:
            sums = self._curator.release(name, body.step, body.query)
            return sums, logged | {"sums": sums / GRID}
        # What was understood is encoded again, so that its spelling does not count.
        asked = self._digest + to_bytes(body)
        sums, masked = self._curator.release_masked(name, body.step, body.query, body.roster, asked)
        logged["roster"] = [site for site, _ in body.roster]
        return masked, logged | {"under_mask": sums / GRID, "masked": masked}

    def _train(self, request: LocalSteps, name: str) -> np.ndarray:
        if self._own_model is None:
            raise BadMessage("The server asked for local steps, but the study has no own model.")
        try:
            self._own_model.load(request.model)
        except ValueError as error:
            raise BadMessage(f"The server's model does not fit this study: {error}.") from None
        rate, wanted = min(request.batch_size / request.persons, 1), len(request.learning_rates)
        steps = functools.partial(self._own_model.train, request)
        return self._curator.train(name, request.share, rate, request.planned, wanted, steps)

    def _admit(self, has_joined: bool) -> None:
        config, study, entries = self._config, self._study, entries_of(self._ledger)
        phases = version_1.phases_of(entries, entry := config.entry(self._run))
        own = [*phases, entries[entry]] if entry in entries else phases
        if has_joined and not own:
            raise Refusal(
                Code.LOST_FILES,
                "This site has taken part in this run, but its ledger has no record of that. Pass "
                "the ledger that it had.",
            )
        if any(one.steps for one in own):
            self._check_return(is_of_version_1=entry not in entries)
        else:
            self._give_up_other_runs(entry)
        if folder := config.folder_of(self._run):
            run_folder.check_free(folder, self._run)
        budget = StudyBudget(
            self._ledger, entry, study.unit, study.budget, config.cap, study.slack, config.cap_alone
        )
        limit, key = version_1.share_left(phases, study), config.key_of(self._run)
        held_out = study.held_out * bool(study.prediction)
        self._curator = Curator(self._cohort, budget, key, held_out, limit, config.keyring)
        self._budget, self._tag = budget, self._curator.tag

    def _check_return(self, *, is_of_version_1: bool) -> None:
        if not self._config.has_key:
            raise Refusal(
                Code.LOST_FILES,
                "This site has taken part in this run, but the key that says who is held out is "
                "gone. Put the file whose name ends in -key.json back beside the ledger.",
            )
        # Such a run kept no digest of its export, but it had sent its exact count.
        hellos = self.log.replies_to(None) if self.log and is_of_version_1 else ()
        terms = dataclasses.replace(self._study, frozen=None).terms()
        had = [m["persons"] for m in hellos if "persons" in m and m["study"] == terms]
        if had and len(self._cohort) not in had:
            raise Refusal(
                Code.CHANGED_EXPORT,
                f"This site joined the run with {had[-1]} {self._study.unit}s, and now has "
                f"{len(self._cohort)}. Go on with the export that it had.",
            )

    def _give_up_other_runs(self, entry: str) -> None:
        """Refuse a run that would spend a budget which the site's operator does not expect."""
        entries, ours = entries_of(self._ledger), [self._study.name, self._config.name]
        others = {n: e for n, e in entries.items() if n != entry and n.rsplit("/", 2)[::2] == ours}
        unfinished = any(e.steps and e.account and e.account.is_open for e in others.values())
        if (
            unfinished or version_1.left_unfinished(entries, ours, self.log)
        ) and not self._config.new_run:
            raise Refusal(
                Code.UNFINISHED_RUN,
                "The server begins a new run, while this site's last run of the study is "
                "unfinished. Start the server with the --out that it had or, to spend a second "
                "budget, join with --new-run.",
            )
        for name in others:
            close(self._ledger, name)
        if any(other.steps for other in entries.values()):
            warn(f"This is a new run, whose ε={self._study.epsilon:g} adds to what the ledger has.")

    def _end(self, end: End) -> None:
        if end.result and (folder := self._config.folder_of(self._run)):
            run_folder.check_free(folder, self._run)
            save_run(run := run_of(self._study, self._run, end.result), folder)
            self._show_progress("")
            self._say("\n".join(summary(run.history, folder)))
        close(self._ledger, self._config.entry(self._run))
        self.is_over = True
        if not end.result:
            self._say("The study has stopped, since the sites have fewer persons than it needs.")
        self._say(f"This study spent ε={self._epsilon():.2f} per {self._study.unit}.")
        if self.log:
            self._say(f"Every message that left this site is in {printable(str(self.log.path))}")

    def _show_progress(self, next_title: str) -> None:
        if self._title:
            spent = f"ε={self._epsilon():.2f} of {self._study.epsilon:g} spent"
            self._say(f"{printable(self._title):12}  {spent}")
        self._title = next_title

    def _left(self) -> float:
        """Return what is left of this run's budget. It tells nothing of the ledger's other runs."""
        entry = entries_of(self._ledger).get(self._config.entry(self._run))
        return max(entry.account.limit - entry.account.used, 0) if entry and entry.account else 0

    def _epsilon(self) -> float:
        return self._study.epsilon_at(self._left())


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value

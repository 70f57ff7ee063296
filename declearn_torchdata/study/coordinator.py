"""A study's server: it runs the analyses, passes their queries on, and adds the replies up."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import FederationError, printable, show_some, warn
from ..privacy.core.budget import MIN_SHARE, Code
from ..privacy.core.curator import Step, exact_sum
from ..privacy.core.masks import unmasked
from ..privacy.core.queries import Count, Query
from ..privacy.core.rows import Side
from ..privacy.core.sums import GRID
from . import version_1
from .ask import COUNT_SHARE, Ask, NoisySum
from .conduct import conduct
from .definition import Study
from .export import no_rows
from .flow import count_flow, flow_share
from .messages import (
    BadMessage,
    Body,
    End,
    LocalSteps,
    Open,
    Release,
    Reply,
    Request,
    decode,
    encode,
)
from .progress import Arrays, Progress
from .reserve import Reserve, planned_reserve
from .results import StudyResult
from .transport import Say, Transport

_REFUSALS = {
    Code.BAD_REQUEST: "could not make sense of a request. Give both the same release",
    Code.CHANGED_EXPORT: "has another export than the one it began with. It must go back to it",
    Code.CHANGED_MACHINE: "has other files or another machine than it began with. It must go back",
    Code.ENDED: "has ended this run, or given it up. Begin a new one, with another --out",
    Code.FAILED: "hit an error, which its own terminal shows. Once that is mended, start again",
    Code.LOST_FILES: "has lost the ledger or the key that it began with. It must put them back",
    Code.OVER_CAP: "would go over its cap on ε. Agree on a smaller epsilon",
    Code.UNFINISHED_RUN: "has another run of this study unfinished. Serve with the --out of that "
    "run, or have the site join with --new-run",
}


class Coordinator:
    """Each pooled sum is stored. To resume is to run again, with those that the folder holds."""

    def __init__(self, study: Study, transport: Transport, progress: Progress, say: Say) -> None:
        self._study, self._transport, self._progress, self._say = study, transport, progress, say
        self.names, self.mu = study.sites, study.mu
        self.sizes: dict[str, float] = {}
        self._counts = version_1.counts(progress, study) | self._stored("count")
        self._left = dict.fromkeys(study.sites, 1.0)
        self._tags = self._stored("tag")
        self._replied: Sequence[str] = ()
        self._no_rows = no_rows(study.schema)
        self._steps, self._title = 0, ""

    @property
    def joined(self) -> list[str]:
        return list(self._counts)

    @property
    def is_finished(self) -> bool:
        return self._progress.has("finished") or self._progress.has("outcome")

    @property
    def is_delivered(self) -> bool:
        return self._counts.keys() <= self._stored("served").keys()

    def run(self) -> StudyResult:
        study, start = self._study, version_1.head_start(self._progress, self._study)
        self.begin("Counts")
        opened = self._step(self._open)
        self._reserve = Reserve(self._progress, reserve := float(opened.get("reserve", 0)))
        ask = Ask(self, float(opened["budget"]) - reserve)
        persons = sum(self.sizes.values())
        self.end(f"about {max(persons, 0):,.0f} {study.unit}s")
        if persons < (study.min_persons or -math.inf):
            self._ask(dict.fromkeys(self.sizes, End(None)), 0)
            raise FederationError(
                f"The noisy count of {study.unit}s is under min_persons, {study.min_persons:,}, so "
                "the study stops with the rest of its budget unspent."
            )
        flow = []
        if share := flow_share(study):
            self.begin("Cohort")
            flow = count_flow(study, dataclasses.replace(ask, budget=share))
            ask = dataclasses.replace(ask, budget=ask.budget - share)
            self.end()
        statistics, results = conduct(study, ask, start)
        self._progress.save("finished", {})
        persons_at = {site: max(round(size), 0) for site, size in self.sizes.items()}
        epsilons = {site: self._study.epsilon_at(left) for site, left in self._left.items()}
        return StudyResult(persons_at, epsilons, statistics.estimate, results, flow)

    def deliver(self, result: StudyResult) -> None:
        """Send the result to each site that lacks it, and wait for those that were there last."""
        served = self._stored("served")
        owed = [site for site in self._study.sites if site not in served]
        awaited = sum(site in (self._replied or self._counts) for site in owed)
        for site, reply in self._exchange(dict.fromkeys(owed, End(result)), awaited).items():
            if not reply.refusal:
                self._store("served", site, 1)
                owed.remove(site)
        if missed := [site for site in owed if site in self._counts]:
            warn(f"The results did not reach {show_some(missed)}. Send them the run folder.")

    def sum(
        self, query: Query, share: float, side: Side, max_rows: int, own_noise: bool = False
    ) -> NoisySum:
        is_shared = bool(self._study.honest_sites) and not own_noise
        pieces = self._reserve.pieces(share) if is_shared else 1

        def pooled() -> Arrays:
            size, found = len(exact_sum(self._no_rows, query, 1)), None
            while found is None:
                paid = max(share / pieces * self._reserve.thrift, MIN_SHARE)
                body = Release(Step(self._steps, paid, side, max_rows), query)
                found = self._shared_sum(body, size) if is_shared else self._own_sum(body, size)
            return {"total": found[0], "sites": np.array(found[1], str), "share": np.array(paid)}

        parts = [self._step(pooled) for _ in range(pieces)]
        rosters = [part["sites"].tolist() for part in parts]
        precisions = [
            float(part["share"]) / self._study.noise_variance(len(roster), own_noise)
            for part, roster in zip(parts, rosters, strict=True)
        ]
        values = np.average([part["total"] / GRID for part in parts], 0, precisions)
        weight = np.average([sum(map(self.sizes.__getitem__, r)) for r in rosters], 0, precisions)
        sites = tuple(site for site in rosters[0] if all(site in roster for roster in rosters))
        return NoisySum(values, sum(precisions) ** -0.5 / self.mu, max(float(weight), 0), sites)

    def noise_variance(self, own_noise: bool) -> float:
        return self._study.noise_variance(len(self.sizes), own_noise)

    def _own_sum(self, body: Release, size: int) -> tuple[np.ndarray, list[str]]:
        replies = self._ask(dict.fromkeys(self._present(), body), self._study.min_sites)
        parts = _values(replies, size, "i")
        return sum(parts.values(), np.zeros(size, np.int64)), list(parts)

    def _shared_sum(self, body: Release, size: int) -> tuple[np.ndarray, list[str]] | None:
        """Return None if it is lost with a site, and must be asked of the others again.

        The roster follows from stored steps alone, so a server that starts again asks the same.
        """
        roster = [s for s in self.names if self._reserve.is_there.get(s, s in self.sizes)]
        body = dataclasses.replace(body, roster=tuple((site, self._tags[site]) for site in roster))
        replies, refusals = self._gather(dict.fromkeys(roster, body), len(roster))
        parts = _values(replies, size + 1, "i")
        if absent := [site for site in roster if site not in parts]:
            others = [site for site in self._present() if site not in roster]
            there = [*parts, *self._gather(dict.fromkeys(others, Open()), 0)[0]]
            if len(there) < self._study.min_sites:
                raise self._too_few(absent, refusals)
            left = min(self._left[site] for site in there)
            if not self._reserve.pay(body.step.share, left, {s: s in there for s in self._counts}):
                raise FederationError(
                    f"{refusals} Too little of the budget is left to repeat a sum without "
                    f"{show_some(absent)}. Wait for it and start again, or begin a new run.".strip()
                )
            self._say(f"Going on without {show_some(absent)}. One sum is asked for again.")
            return None
        if (total := unmasked(list(parts.values()))) is None:
            raise FederationError(
                "The sites' masked replies do not add up, so one of them is corrupt. Nothing is "
                "made of them. Run the same commands again, which asks for them at no cost."
            )
        self._present()
        return total, roster

    def train(
        self, steps: dict[str, LocalSteps], say_in_mean: dict[str, float]
    ) -> tuple[np.ndarray, tuple[str, ...]]:
        def pooled() -> Arrays:
            share, there = first.share * self._reserve.thrift, self._present()
            asked = {s: dataclasses.replace(steps[s], share=share) for s in there if s in steps}
            came = self._ask(asked, self._study.min_sites)
            replies = _values(came, len(first.model.weights), "f")
            shares = [say_in_mean[site] for site in replies]
            mean = np.average([*replies.values()], 0, shares) if replies else first.model.weights
            return {"weights": mean, "sites": np.array(list(replies), str)}

        first = next(iter(steps.values()))
        found = self._step(pooled)
        return found["weights"], tuple(found["sites"].tolist())

    def begin(self, title: str) -> None:
        self._title = title

    def end(self, *words: str) -> None:
        spent = self._study.epsilon_at(min(self._left.values()))
        line = f"{self._title:12}", f"ε spent {spent:.2f} of {self._study.epsilon:g}", *words
        self._say(printable("  ".join(filter(None, line))))

    def _step(self, work: Callable[[], Arrays]) -> Arrays:
        """Return what `work` gives, now or in an earlier start."""
        self._steps += 1
        if not self._progress.has(name := f"step-{self._steps}"):
            found = work()
            known = {"left": np.array([*self._left.values()]), "counted": np.array(self.joined)}
            self._progress.save(name, found | known)
        found = self._progress.load(name)
        self._left = dict(zip(self._study.sites, found["left"].tolist(), strict=True))
        # Only counts that were known by this step may shape the next, or a resume would differ.
        self.sizes |= {site: self._counts[site] for site in found["counted"].tolist()}
        return found

    def _open(self) -> Arrays:
        """Have every site reserve its budget, before any of them spends."""
        if self._progress.has("outcome"):  # of format 1, so nothing is left to ask
            self._left |= dict.fromkeys(self._counts, 0)
            return {"budget": np.array(1.0)}
        there = self._ask(dict.fromkeys(self._study.sites, Open()), self._study.min_sites)
        budget = min(reply.left for reply in there.values())
        self._count(list(there), self._study.min_sites)
        if version_1.counts(self._progress, self._study):
            return {"budget": np.array(max(budget, MIN_SHARE))}
        return {
            "budget": np.array(1 - COUNT_SHARE),
            "reserve": np.array(planned_reserve(self._study)),
        }

    def _count(self, sites: Sequence[str], quorum: int) -> None:
        lacking = [site for site in sites if site not in self._counts]
        asked = dict.fromkeys(lacking, Release(Step(0, COUNT_SHARE), Count()))
        replies = self._ask(asked, quorum - len(self._counts))
        for site, total in _values(replies, 1, "i").items():
            if self._study.honest_sites:
                self._store("tag", site, replies[site].tag)
                self._tags[site] = replies[site].tag
            self._store("count", site, count := float(total[0]) / GRID)
            self._counts[site] = count

    def _present(self) -> list[str]:
        """A site that comes late is counted first."""
        self._count(self._study.sites, 0)
        return [site for site in self._study.sites if site in self._counts]

    def _ask(self, bodies: Mapping[str, Body], quorum: int) -> dict[str, Reply]:
        """Return the replies of the sites that go on, or raise if they are too few."""
        replies, refusals = self._gather(bodies, quorum)
        if len(replies) < quorum:
            raise self._too_few([site for site in bodies if site not in replies], refusals)
        return replies

    def _too_few(self, absent: list[str], refusals: str) -> Exception:
        silent = (
            f"{show_some(absent)} gave no reply within {self._study.patience:g} seconds. Run the "
            "same commands again to go on."
        )
        needed = self._study.min_sites
        return FederationError(f"{refusals or silent} The study needs {needed} site(s).")

    def _gather(self, bodies: Mapping[str, Body], quorum: int) -> tuple[dict[str, Reply], str]:
        replies: dict[str, Reply] = {}
        refused: dict[str, str] = {}
        while wanted := {s: b for s, b in bodies.items() if s not in replies and s not in refused}:
            came = self._exchange(wanted, max(quorum - len(replies), 0))
            for site, reply in came.items():
                if reply.refusal in _REFUSALS:
                    refused[site] = f"{site} {_REFUSALS[reply.refusal]}."
                    self._say(refused[site])
                else:
                    replies[site], self._left[site] = reply, reply.left
            is_hopeless = len(bodies) - len(refused) < quorum
            if len(replies) >= quorum or is_hopeless or not came.keys() & refused.keys():
                break
        self._replied = list(replies) if quorum else self._replied
        return replies, " ".join(refused.values())

    def _exchange(self, bodies: Mapping[str, Body], quorum: int) -> dict[str, Reply]:
        requests = {
            site: encode(Request(self._progress.run, site in self._counts, self._title, body))
            for site, body in bodies.items()
        }
        came = self._transport.exchange(requests, quorum=quorum, timeout=self._study.patience)
        return {site: decode(content, Reply) for site, content in came.items()}

    def _store(self, fact: str, site: str, value: float | str) -> None:
        self._progress.save(f"{fact}-{self._study.sites.index(site) + 1}", {fact: np.array(value)})

    def _stored(self, fact: str) -> dict[str, Any]:
        names = {site: f"{fact}-{number}" for number, site in enumerate(self._study.sites, 1)}
        has, load = self._progress.has, self._progress.load
        return {
            s: np.asarray(load(name).get(fact, 1)).item() for s, name in names.items() if has(name)
        }


def _values(replies: Mapping[str, Reply], size: int, kind: str) -> dict[str, np.ndarray]:
    found = {site: reply.values for site, reply in replies.items() if reply.values is not None}
    if odd := [site for site, v in found.items() if (v.shape, v.dtype.kind) != ((size,), kind)]:
        raise BadMessage(f"{show_some(odd)} sent something other than the {size} numbers due.")
    return found

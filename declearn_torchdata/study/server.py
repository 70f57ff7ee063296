"""A study's server: it asks the sites for statistics, rounds and counts, and pools the replies."""

import asyncio
import math
import socket
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import OptionError, printable, show, show_some, warn
from ..privacy.statistics import NoisySum, pooled
from . import figures, run_folder
from .allowance import Plan
from .evaluation import Evaluation
from .file import Study
from .messages import Message
from .outcome import UNKNOWN, Outcome
from .party import Party
from .progress import Arrays, Progress, run_name
from .report import page as report
from .transport.credentials import HOW_TO_MAKE, ServerCredentials, is_loopback
from .transport.server import Reception, Say


def serve(
    study: Study, out: Path, host: str, port: int, credentials: Path | None, say: Say
) -> None:
    if credentials is None and not is_loopback(host):
        raise OptionError(
            f"Other machines can reach {show(host)}, so it needs TLS and a secret for each site: "
            f"pass --credentials. {HOW_TO_MAKE}"
        )
    admits = ServerCredentials.load(credentials, study.sites) if credentials else None
    with listen(host, port) as listener:
        server = Server(study, out, admits, say)
        shown = f"[{host}]" if ":" in host else host
        address = f"{'wss' if admits else 'ws'}://{shown}:{listener.getsockname()[1]}"
        say(f"Serving {show(study.name)} at {address}, for {', '.join(study.sites)}.")
        server.run(listener)


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise OptionError(
            f"Cannot listen on {show(host)}, port {port}: {error.strerror}. Change --host or "
            "--port."
        ) from None


class Server:
    """A run is a fixed series of steps. Those that its folder holds are read and not redone."""

    def __init__(
        self, study: Study, out: Path, credentials: ServerCredentials | None, say: Say
    ) -> None:
        self._study, self._party, self._out, self._say = study, Party(study), out, say
        self._progress = Progress(out, study)
        self._reception = Reception(study, credentials, say)
        self._epsilons = self._spent_by_then = np.zeros(len(study.sites))

    @property
    def is_finished(self) -> bool:
        return self._progress.has("outcome")

    def run(self, listener: socket.socket) -> None:
        with self._progress.locked():
            asyncio.run(self._run(listener))

    async def _run(self, listener: socket.socket) -> None:
        progress, sites = self._progress, self._study.sites
        if self.is_finished:
            self._say("This run is finished, so nothing is trained. For a new one, change --out.")
        elif progress.has("sizes"):
            self._say("Going on with the unfinished run in this folder.")
        async with self._reception.open(listener):
            self._sizes = (await progress.once("sizes", self._gather))["sizes"]
            self._plan = Plan.of(self._study, self._sizes.tolist())
            self._reception.open_with(self._setup, self._admit)
            outcome = Outcome(**await progress.once("outcome", self._conduct))
            run = run_name(progress.run, self._study)
            history = outcome.save(self._out, self._party, self._plan, run)
            owed = {s for s in sites if self._has("joined", s) and not self._has("served", s)}
            served = await self._reception.tell(outcome.message(), self._farewell, owed)
        if missed := owed - served:
            warn(f"The model did not reach {show_some(sorted(missed))}. Send them the run folder.")
        for line in summary(history, self._out):
            self._say(line)

    async def _gather(self) -> Arrays:
        await self._reception.gather()
        return {"sizes": np.array([seat.persons for seat in self._reception.seats.values()])}

    def _step_of(self, event: str, site: str) -> str:
        return f"{event}-{self._study.sites.index(site) + 1}"

    def _has(self, event: str, site: str) -> bool:
        return self._progress.has(self._step_of(event, site))

    def _persons_of(self, site: str) -> int:
        """Return the count with which a site joined this run, or 0."""
        step = self._step_of("joined", site)
        return int(self._progress.load(step)["persons"]) if self._progress.has(step) else 0

    def _setup(self, site: str) -> Message:
        return Message.of(
            "setup", run=self._progress.run, sizes=self._sizes, had=self._persons_of(site)
        )

    def _admit(self, site: str, reply: Message, persons: int) -> None:
        self._note_spent(site, reply.expect("ready"))
        self._progress.save(self._step_of("joined", site), {"persons": np.array(persons)})

    def _farewell(self, site: str, reply: Message, _: int) -> None:
        reply.expect("done")
        self._progress.save(self._step_of("served", site), {})

    def _note_spent(self, site: str, reply: Message) -> None:
        self._epsilons[self._study.sites.index(site)] = reply.numbers("epsilon")

    async def _once(self, step: str, work: Any, *arguments: Any) -> Arrays:
        """Keep with each step what the sites had spent, for a site that never comes back."""

        async def with_epsilons() -> Arrays:
            return await work(*arguments) | {"epsilons": self._epsilons}

        arrays = await self._progress.once(step, with_epsilons)
        self._spent_by_then = arrays.pop("epsilons")
        self._epsilons = np.maximum(self._epsilons, self._spent_by_then)
        return arrays

    async def _conduct(self) -> Arrays:
        study, party = self._study, self._party
        await self._reception.await_setup(set(filter(self._persons_of, study.sites)))
        self._estimate = party.scaling.first_estimate()
        for stage in range(party.scaling.stages):
            found = await self._once(f"statistics-{stage + 1}", self._statistics, stage)
            self._estimate = found["estimate"]
        party.fit(self._estimate)
        self._evaluation = Evaluation(party.fitted, self._plan.persons)
        self._say(f"Statistics    {self._spent()}")
        weights, took_part, curve = party.weights(), [], []
        for number in range(1, study.rounds + 1):
            found = await self._once(f"round-{number}", self._round, number, weights)
            weights = found["weights"]
            took_part.append(found["took_part"])
            point = await self._once(f"curve-{number}", self._curve, number, weights)
            curve.append(point["figure"])
            self._say(self._round_in_words(number, figures.Figure(*curve[-1]), took_part[-1]))
        results = await self._evaluate(weights)
        return results | {
            "estimate": self._estimate,
            "weights": weights,
            "persons": np.array(list(map(self._persons_of, study.sites))),
            "epsilons": self._epsilons,
            "took_part": np.array(took_part, int),
            "curve": np.array(curve, float),
        }

    async def _ask(self, kind: str, read: Any, **content: Any) -> dict[str, Any]:
        """Return the replies, without those of sites whose budget for this phase is used up."""

        def checked(site: str, reply: Message, persons: int) -> Any:
            self._note_spent(site, reply)
            return None if reply.kind == "spent" else read(reply.expect(kind), persons)

        request = Message.of(kind, estimate=self._estimate, **content)
        replies = await self._reception.ask(request, checked)
        return {site: reply for site, reply in replies.items() if reply is not None}

    async def _sums(self, kind: str, size: int, **content: Any) -> list[NoisySum]:
        deviation = self._plan.releases[kind].noise_multiplier

        def read(reply: Message, persons: int) -> NoisySum:
            return NoisySum(reply.numbers("sums", size), deviation, persons)

        return list((await self._ask(kind, read, **content)).values())

    async def _statistics(self, stage: int) -> Arrays:
        scaling = self._party.scaling
        sums = await self._sums("statistics", scaling.size, stage=stage)
        return {"estimate": scaling.refined(self._estimate, sums)}

    async def _round(self, number: int, weights: np.ndarray) -> Arrays:
        def read(reply: Message, persons: int) -> tuple[int, np.ndarray]:
            return persons, self._party.read_weights(reply)

        replies = await self._ask("training", read, round=number, weights=weights)
        took_part = np.array([site in replies for site in self._study.sites])
        weights = self._plan.recipe.average(weights, list(replies.values()))
        return {"weights": weights, "took_part": took_part}

    async def _scores(self, kind: str, cap: float, **content: Any) -> list[figures.Figure | None]:
        size = self._evaluation.score_size
        sums = pooled(await self._sums(kind, size, cap=cap, **content), size)
        is_quantity = self._study.target[1].is_quantity
        return [*figures.errors(sums, cap)] if is_quantity else [figures.accuracy(sums)]

    async def _curve(self, number: int, weights: np.ndarray) -> Arrays:
        found = None
        if number in self._evaluation.curve_rounds:
            cap = self._evaluation.usual_cap
            found = (await self._scores("curve", cap, round=number, weights=weights))[0]
        return {"figure": np.array(found or UNKNOWN)}

    async def _histogram(self, weights: np.ndarray) -> Arrays:
        self._party.load(weights)
        deviation = self._plan.releases["histogram"].noise_multiplier * math.sqrt(len(self._sizes))
        edges = self._evaluation.edges(self._party.module, deviation)
        size = self._evaluation.histogram_size(edges)
        sums = await self._sums(
            "histogram", size, weights=weights, bins=len(edges) + 1, edges=edges
        )
        counts, is_quantity = pooled(sums, size), self._study.target[1].is_quantity
        return {
            "cap": np.array(self._evaluation.cap(edges, counts)),
            "auc": np.array((not is_quantity and figures.auc(counts)) or UNKNOWN),
        }

    async def _evaluate(self, weights: np.ndarray) -> Arrays:
        first = {"cap": np.array(1.0), "auc": np.array(UNKNOWN)}
        if "histogram" in self._plan.releases:
            first = await self._once("histogram", self._histogram, weights)
        found: list[Any] = [UNKNOWN]
        if "score" in self._plan.releases:
            scores = await self._scores("score", float(first["cap"]), weights=weights)
            found = [figure or UNKNOWN for figure in scores]
            self._spent_by_then = self._epsilons
            self._say(f"Evaluation    {self._spent()}")
        return {"results": np.array([*found, first["auc"]][:2], float), "cap": first["cap"]}

    def _spent(self) -> str:
        return f"ε spent {self._spent_by_then.max():.2f} of {self._study.epsilon:g}"

    def _round_in_words(self, number: int, point: figures.Figure, there: np.ndarray) -> str:
        words = [f"{f'Round {number}/{self._study.rounds}':12}", self._spent()]
        if point != UNKNOWN:
            is_quantity = self._study.target[1].is_quantity
            words.append(
                f"training error about {point.value:.3g}"
                if is_quantity
                else f"training accuracy about {point.value:.0%}"
            )
        if absent := [
            site for site, came in zip(self._study.sites, there, strict=True) if not came
        ]:
            words.append(f"without {', '.join(absent)}")
        return "  ".join(words)


def summary(history: dict[str, Any], folder: Path) -> list[str]:
    where = printable(str(folder / run_folder.REPORT))
    return ["", *map(printable, report.results_in_words(history)), f"The report is in {where}"]

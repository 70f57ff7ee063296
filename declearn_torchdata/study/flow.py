"""How many persons each of the cohort's rules leaves, as a paper's flow chart shows it."""

from ..privacy.core.queries import Stages
from ..schema.declaration import cohort_of
from .ask import Ask
from .definition import Study
from .export import flow_of
from .methods.ratios import count
from .results import Estimate

_SHARE = 0.02


def flow_share(study: Study) -> float:
    return _SHARE * bool(cohort_of(study.schema)[0])


def count_flow(study: Study, ask: Ask) -> list[Estimate]:
    """Return those who were screened, and then those whom each rule removed and left."""
    rules = flow_of(study.schema)
    counts, noise_std, *_ = ask.of_side("screened", 1)(Stages(len(rules) + 1), 1)
    left = [count(counts[n:].sum(), noise_std * len(counts[n:]) ** 0.5) for n in range(len(counts))]
    table = [Estimate("screened", "", "all", left[0])]
    for rule, removed, kept in zip(rules, counts, left[1:], strict=False):
        table += [Estimate("removed", rule, "all", count(removed, noise_std))]
        table += [Estimate("left", rule, "all", kept)]
    return table

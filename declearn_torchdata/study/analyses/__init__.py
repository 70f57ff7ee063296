"""One kind of analysis in each file. To add one, subclass `Analysis` and list it here."""

from ..definition import Study
from .base import Analysis
from .prediction import Prediction

KINDS: dict[str, type[Analysis]] = {"prediction": Prediction}


def analyses_of(study: Study) -> dict[str, Analysis]:
    return {name: KINDS[table["kind"]](**table) for name, table in study.analyses.items()}

"""One kind of analysis in each file. To add one, subclass `Analysis` and list it here."""

from ..definition import Study
from .base import Analysis
from .describe import Describe
from .prediction import Prediction
from .regression import Regression
from .survival import Survival
from .validation import Validation

KINDS: dict[str, type[Analysis]] = {
    "describe": Describe,
    "survival": Survival,
    "prediction": Prediction,
    "regression": Regression,
    "validation": Validation,
}


def analyses_of(study: Study) -> dict[str, Analysis]:
    return {name: KINDS[table["kind"]](**table) for name, table in study.analyses.items()}

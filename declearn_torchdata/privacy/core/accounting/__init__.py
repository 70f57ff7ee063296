"""From noise to epsilon and back, for the rate and the steps that really run."""

from .bounds import BOUNDING_ACCOUNTANTS, epsilon_of, merged
from .terms import Budget, Spent, Steps

__all__ = ["BOUNDING_ACCOUNTANTS", "Budget", "Spent", "Steps", "epsilon_of", "merged"]

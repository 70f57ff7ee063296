"""The closed list of what a site may be asked for.

A query is a frozen dataclass of public numbers. Its `contribute` gives each row's vector, as blocks
of `sums.py`, and must make it from that person's rows alone, to the last bit. It never raises on a
row's values. It need not bound anything, since the curator does.
"""

from .counts import Count, Histogram, Offsets, RowsPerPerson, Spread, Stages
from .evaluation import Errors, Placements, Risks, Scores, Timing, Totals
from .fitting import Curvature, Gradient
from .follow_up import FollowUp
from .forest import Leaves
from .regression import Information, Score, ScoreSpread
from .summary import Summary

Query = (
    Count
    | Curvature
    | Errors
    | FollowUp
    | Gradient
    | Histogram
    | Information
    | Leaves
    | Offsets
    | Placements
    | Score
    | ScoreSpread
    | Risks
    | RowsPerPerson
    | Scores
    | Spread
    | Stages
    | Summary
    | Timing
    | Totals
)  # fmt: skip

"""The closed list of what a site may be asked for.

A query is a frozen dataclass of public numbers. Its `contribute` gives each row's vector, as blocks
of `sums.py`, and must make it from that row alone, to the last bit. It never raises on a row's
values. It need not bound anything, since the curator does.
"""

from .counts import Count, Histogram, RowsPerPerson, Spread
from .evaluation import Errors, Placements, Scores
from .fitting import Curvature, Gradient

Query = (
    Count
    | Curvature
    | Errors
    | Gradient
    | Histogram
    | Placements
    | RowsPerPerson
    | Scores
    | Spread
)  # fmt: skip

"""How a built-in model's weights line up with the schema's fields."""

from collections.abc import Sequence

import numpy as np

from ...privacy.core.queries.model import MAX_FEATURE, Features, Lookup, Network, Vector
from ...schema.schema import rules_of
from .scaling import Statistics

_MAX_DENSE_LEVELS = 32  # a category with more is looked up, in time that does not grow with them
_LEAST_VARIANCE = 0.04  # added to a field's, so that a rare category is not blown up without end
_FARTHEST = 4.0  # scales from the centre, at which a feature is capped under heavy noise
_VECTOR_LENGTH = 4.0  # so a vector weighs as much as 16 numbers, unless it has fewer


class Design:
    """Weights are a matrix with a row for each unit, and a column for each feature.

    `precision` runs from 0 under heavy noise to 1 under none. As it rises, extreme values count in
    full, and a rare level is stretched until it is as easy to learn as a common one.
    """

    def __init__(
        self, statistics: Statistics, precision: float, vectors: Sequence[Vector] = ()
    ) -> None:
        declared, column = rules_of(statistics.declared, "x"), 0
        # For each feature: its column as served, centre, scale, limit and share.
        parts: dict[str, dict[str, np.ndarray]] = {
            "number": {},
            "flag": {},
            "level": {},
            "vector": {},
            "wide": {},
        }
        for name, rule in rules_of(statistics.schema, "x").items():
            if rule.shape:
                continue
            key, width = f"x.{name}", len(rule.feature_names(name)) - rule.is_quantity
            if rule.is_quantity:
                is_open = declared[name].centre is None and declared[name].scale is None
                limit = _FARTHEST / max(1 - precision, 1e-3) if is_open else MAX_FEATURE
                parts["number"][key] = np.array([[column, *rule.scaling, limit, 0]])
                column += 1
            if width:
                shares = statistics.shares[key].clip(0, 1)
                scale = (shares @ (1 - shares) + _LEAST_VARIANCE) ** 0.5
                is_wide = width > _MAX_DENSE_LEVELS
                own = column + np.arange(width), shares * (not is_wide), scale, MAX_FEATURE, shares
                kind = "flag" if rule.is_quantity else "wide" if is_wide else "level"
                parts[kind][key] = np.column_stack(np.broadcast_arrays(*own))
                column += width
        for vector in vectors:
            scale = 1 / min((size := len(vector.centre)) ** 0.5, _VECTOR_LENGTH)
            about = np.broadcast_arrays(column + np.arange(size), 0, scale, MAX_FEATURE, 0)
            parts["vector"][vector.field] = np.column_stack(about)
            column += size
        table = np.vstack([[-1, 0, 1, 1, 0], *(p for own in parts.values() for p in own.values())])
        columns, self._centres, scales, limits, self._shares = table.T
        self._columns, self._limits = columns[1:].astype(int), limits.clip(0, MAX_FEATURE)
        kinds = [kind for kind, own in parts.items() for part in own.values() for _ in part]
        self._is_number = np.array(["number", *kinds]) == "number"
        self._is_level = np.isin(["number", *kinds], ["flag", "level", "wide"])
        rarity = np.sqrt(self._shares + statistics.share_noise + 1e-3) / scales
        self.stretch = np.where(self._is_level, np.minimum(rarity, 1) ** -precision, 1)
        self._scales = scales / self.stretch
        self._wide = {key: len(part) for key, part in parts["wide"].items()}
        self.dense = dense = len(table) - sum(self._wide.values())
        self.splits = dense + np.cumsum([0, *self._wide.values()])[:-1]
        spread = self._shares * (1 - self._centres).clip(0) / self._scales**2
        self.variances = np.where(self._is_level, spread, 1)
        for part in parts["vector"].values():
            self.variances[np.isin(columns, part[:, 0])] = 1 / part[:, 2] ** 2 / len(part)
        self.length = float(self.variances.sum()) ** 0.5  # the usual norm of a row
        self._features = Features(
            tuple(parts["number"]),
            tuple(parts["flag"]),
            tuple((key, len(part)) for key, part in parts["level"].items()),
            self._centres[:dense],
            self._scales[:dense],
            self._limits[:dense],
            tuple(vectors),
        )

    def network(self, weights: np.ndarray, last: np.ndarray) -> Network:
        first, *tables = np.split(weights, self.splits, axis=1)
        gains = np.split(1 / self._scales, self.splits)[1:]
        return Network(self._features, tuple(map(Lookup, self._wide, gains, tables)), first, last)

    def state(self, weights: np.ndarray, last: np.ndarray) -> dict[str, np.ndarray]:
        """Return the state of a `TableModel` with the same outputs."""
        served, outputs = self._columns.argsort() + 1, len(last)
        state = {
            "limit": self._limits[served],
            "mean": (self._centres * self._is_level)[served],
            "gain": np.where(self._is_number, 1, 1 / self._scales)[served],
            "offset": np.zeros(outputs),
            "linear.weight": weights[:outputs, served],
            "linear.bias": weights[:outputs, 0],
        }
        if vectors := self._features.vectors:
            state["centre"] = np.concatenate([vector.centre for vector in vectors])
        hidden = {
            "hidden.0.weight": weights[outputs:, served],
            "hidden.0.bias": weights[outputs:, 0],
            "hidden.2.weight": last,
        }
        return state | hidden if last.size else state

    def from_served(self, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """Take in the weights of a layer whose levels were all centred, and none stretched."""
        own = np.column_stack([bias, weights[:, self._columns]]) / self.stretch
        own[:, 0] -= (own * self._shares / self._scales)[:, self.dense :].sum(axis=1)
        return own

"""Gather the reports of a simulation's processes, which can arrive in any order, into rounds."""

import collections
from typing import Any

import torch
from torch import nn

from ...errors import printable
from .checkpoint import Arrays, Round

_SHOWN = {"accuracy": "accuracy {:6.1%}", "auc": "AUC {:.3f}", "mae": "mean error {:.4g}"}


class History:
    def __init__(self, total: int, private_clients: int, unit: str | None, verbose: bool) -> None:
        self.rounds: list[Round] = []
        self._total, self._private_clients = total, private_clients
        self._unit, self._verbose = unit, verbose
        self._evaluated: dict[int, tuple[Round, Arrays | None]] = {}
        self._spent: dict[int, dict[str, float]] = collections.defaultdict(dict)
        self._kept: tuple[int, Arrays] = 0, {}

    def add(self, sender: str, event: str, content: Any) -> None:
        if event == "specs":
            self._say(content + "\n")
        elif event == "evaluated":
            self._evaluated[content[0]["round"]] = content
        else:
            self._spent[content[0]][sender] = content[1]
        while (number := len(self.rounds) + 1) in self._evaluated:
            if len(self._spent[number]) < self._private_clients:
                break
            self._complete(*self._evaluated.pop(number))

    def load_kept_round(self, module: nn.Module) -> None:
        number, weights = self._kept
        for name, values in weights.items():
            module.get_parameter(name.removeprefix("module.")).data.copy_(torch.from_numpy(values))
        for entry in self.rounds:
            entry["kept"] = entry["round"] == number

    def _complete(self, entry: Round, weights: Arrays | None) -> None:
        number = entry["round"]
        spent = dict(sorted(self._spent.pop(number).items()))
        epsilon = max(spent.values(), default=None)
        del entry["sent"]  # the clients' copies end with their processes
        self.rounds.append(
            entry | {"epsilon": epsilon, "client_epsilon": spent, "unit": self._unit}
        )
        if weights is not None:
            self._kept = number, weights
        parts = [
            f"Round {number:>{len(str(self._total))}}/{self._total}",
            f"loss {entry['loss']:.4f}",
        ]
        parts += [form.format(entry[key]) for key, form in _SHOWN.items() if entry[key] is not None]
        if spent:
            each = ", ".join(f"{printable(name)} {value:.2f}" for name, value in spent.items())
            parts.append(f"ε spent per {self._unit}: {each}")
        self._say("  ".join(parts))

    def _say(self, text: str) -> None:
        if self._verbose:
            print(text, flush=True)

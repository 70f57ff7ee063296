"""Pickles name a class by its module, so the old names of moved modules must still import."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PLACES = {
    f"{__package__}.{old}": new
    for old, new in {
        "federation": None,
        "federation.fairness": ".integrations.declearn.fairness",
        "privacy.accounting": None,
        "privacy.accounting.terms": ".privacy.core.accounting.terms",
        "privacy.keyword_module": ".privacy.sgd.keyword_module",
        "privacy.ledger": ".privacy.core.ledger",
        "privacy.ledger_file": ".privacy.core.ledger_file",
        "privacy.opacus_forward": ".integrations.opacus.forward",
        "privacy.opacus_ghost": ".integrations.opacus.ghost",
    }.items()
}


class _OldNames(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=not _PLACES[name]) if name in _PLACES else None

    def exec_module(self, module: ModuleType) -> None:
        if place := _PLACES[module.__name__]:
            names = vars(importlib.import_module(place, __package__))
            vars(module).update({k: v for k, v in names.items() if not k.startswith("__")})


sys.meta_path.append(_OldNames())  # last, so it is asked only for what no file provides

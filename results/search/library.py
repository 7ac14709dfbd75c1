"""Getting at Optuna, which is an extra and slow to import."""

from __future__ import annotations

import warnings
from functools import cache
from importlib.util import find_spec
from typing import Any

REMEDY = "Install it with `pip install 'labq[search]'`"


def has_optuna() -> bool:
    return find_spec("optuna") is not None


@cache
def load_optuna() -> Any:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    return optuna

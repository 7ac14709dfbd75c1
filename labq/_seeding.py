"""Making seeds, and seeding Python, NumPy and torch without importing a library that is not in use. Private."""

from __future__ import annotations

import random
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from labq.injob import context

_SEEDERS = {"numpy.random": "seed", "torch": "manual_seed"}


def fresh_seed() -> int:
    """Like a DataLoader's, it follows `torch.manual_seed`. It also differs between ranks that were seeded alike."""
    torch = sys.modules.get("torch")
    drawn = int(torch.randint(2**62, (), device="cpu")) if torch else random.getrandbits(62)
    return derive_seed(drawn, context().rank)


def derive_seed(*parts: object) -> int:
    """Unlike `seed + number`, it gives worker 1 of seed 0 another stream than worker 0 of seed 1."""
    return random.Random("/".join(map(str, parts))).getrandbits(32)


class Seeder:
    """As an import hook, it seeds the libraries that arrive later, such as in a scene's `connect`."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        sys.meta_path.insert(0, self)

    def seed(self) -> None:
        random.seed(self._seed)
        for name, seeder in _SEEDERS.items():
            if module := sys.modules.get(name):
                getattr(module, seeder)(self._seed)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _SEEDERS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    getattr(module, _SEEDERS[name])(self._seed)

            loader.exec_module = execute_and_seed
        return spec

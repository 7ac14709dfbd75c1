"""The steps and values of one name, whichever source gave them."""

from __future__ import annotations

from array import array
from dataclasses import dataclass


@dataclass(frozen=True)
class Series:
    """The arrays hold doubles and are equally long. `numpy.asarray` reads them without a copy."""

    steps: array[float]  # ascending, each once
    values: array[float]
    unit: str = "step"  # what the steps count, for the title of an axis
    times: array[float] | None = None  # Unix time, where the source gives it

    def __len__(self) -> int:
        return len(self.values)

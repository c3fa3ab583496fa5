"""The functions that a formula can call: formulaic's, with two replaced."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from formulaic import transforms
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts


@dataclasses.dataclass(frozen=True)
class Categorical:
    """Labels and their coding: what `C` returns."""

    data: Any
    contrasts: Any = None
    levels: Sequence[Any] | None = None
    spans_intercept: bool = True

    def get_contrasts(self) -> Contrasts:
        contrasts = TreatmentContrasts if self.contrasts is None else self.contrasts
        contrasts = contrasts() if isinstance(contrasts, type) else contrasts
        return contrasts if isinstance(contrasts, Contrasts) else CustomContrasts(contrasts)


def _hash_labels(
    data: Any, levels: int, contrasts: Any = None, *, spans_intercept: bool = False
) -> Categorical:
    buckets = np.asarray(transforms.hashed(data, levels))
    return Categorical(buckets, contrasts, range(levels), spans_intercept)


TRANSFORMS: dict[str, Any] = transforms.TRANSFORMS | {
    "C": Categorical,
    "hashed": _hash_labels,
    "exp10": lambda x: 10.0**x,  # formulaic 1.2.2 computes x¹⁰
}

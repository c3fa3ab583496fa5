"""The choices that `infer` takes, checked once."""

import numbers
import typing
from typing import Any, Literal

from jaxreg.errors import InputError
from jaxreg.model.model import Model
from jaxreg.runtime.pytree import pytree, static

type Covariance = Literal["classical", "HC0", "HC1", "HC2", "HC3", "HAC", "cluster"]
type WeightKind = Literal["counts", "sampling"]


@pytree
class InferenceRequest:
    cov: Covariance = static()
    weights_are: WeightKind | None = static()
    """None means counts, if they are integers."""
    lags: int | None = static(default=None)
    cluster_bounds: tuple[int, ...] = static(default=())
    """A bound on the indices in each column of cluster labels. Two-way clusters have three."""

    @classmethod
    def parse(
        cls,
        model: Model,
        cov: Any,
        weights_are: Any,
        *,
        has_rows: bool,
        has_clusters: bool,
        lags: Any = None,
        has_panels: bool = False,
    ) -> InferenceRequest:
        check_weight_kind(weights_are)
        if cov is None:
            cov = "cluster" if has_clusters else "HC1" if weights_are == "sampling" else "classical"
        if cov not in (choices := typing.get_args(Covariance.__value__)):
            reason = f"cov must be one of {', '.join(choices)}, not {cov!r}"
            raise InputError(reason, parameter="cov")
        if has_clusters != (cov == "cluster"):
            reason = 'cov="cluster" and clusters= go together; with clusters=, omit cov'
            raise InputError(reason, parameter="cov")
        if cov != "HAC" and (lags is not None or has_panels):
            name = "panels" if lags is None else "lags"
            raise InputError(f'{name}= needs cov="HAC", not cov={cov!r}', parameter=name)
        request = cls(cov, weights_are, _check_lags(lags) if cov == "HAC" else None)
        if request.is_sampling and not request.is_robust:
            reason = 'weights_are="sampling" has no classical errors'
            raise InputError(reason, parameter="cov", remedies=['pass cov="HC1"', "omit cov"])
        if request.is_robust:
            name, value = ("weights_are", weights_are) if request.is_sampling else ("cov", cov)
            if model.has_prior:
                reason = f"{name}={value!r} needs a fit without a prior, which biases it"
                raise InputError(reason, parameter=name)
            if model.noise.varies_by_row:
                reason = f"{name}={value!r} needs a fit without {type(model.noise).__name__}"
                raise InputError(reason, parameter=name)
            if not has_rows:
                reason = f"{name}={value!r} needs the rows: infer(fit, X, y, weights, ...)"
                raise InputError(reason, parameter=name)
        return request

    @property
    def is_robust(self) -> bool:
        return self.cov != "classical"

    @property
    def is_two_way(self) -> bool:
        return len(self.cluster_bounds) > 1

    @property
    def is_sampling(self) -> bool:
        return self.weights_are == "sampling"


def _check_lags(lags: Any) -> int:
    if not isinstance(lags, numbers.Integral) or isinstance(lags, bool) or int(lags) < 0:
        reason = (
            'cov="HAC" needs lags=, the greatest distance in rows at which errors are correlated: '
            f"an integer of at least 0, not {lags!r}"
        )
        raise InputError(reason, parameter="lags")
    return int(lags)


def check_weight_kind(weights_are: Any) -> None:
    if weights_are not in (None, *typing.get_args(WeightKind.__value__)):
        reason = f'weights_are must be "counts" or "sampling", not {weights_are!r}'
        raise InputError(
            reason, parameter="weights_are", remedies=["for inverse variances, fit with precision="]
        )


def check_level(level: Any) -> float:
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        reason = f"level must be a number between 0 and 1, such as 0.95, not {level!r}"
        raise InputError(reason, parameter="level")
    return float(level)

"""The forecaster. Shapes: T steps shown, H forecast, F features, K components, V values, S samples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from llarp.methods.dicl.numerals import Numerals
from llarp.methods.frozen import FrozenModel, Tokens
from llarp.models.settings import SMALL_MODEL
from llarp_base.errors import InputError, unknown

Floats = NDArray[np.float64]
_WRITTEN_RANGE = (1.5, 8.5)
_SCALE_END = 10


@dataclass(frozen=True)
class Forecast:
    """For each step, a distribution over each component. Components are independent of one another."""

    probabilities: Floats
    """HKV. Value v stands for the v-th of V equal bins from 0 to 10."""
    _to_features: Callable[[Floats], Floats]

    @property
    def mean(self) -> Floats:
        """HF."""
        return self._features(self.probabilities @ np.arange(self.probabilities.shape[-1]) + 0.5)

    @property
    def mode(self) -> Floats:
        """HF."""
        return self._features(self.probabilities.argmax(axis=-1) + 0.5)

    def sample(self, count: int, seed: int | None = None) -> Floats:
        """SHF. Each step is drawn on its own, so a sample is no trajectory."""
        rng = np.random.default_rng(seed)
        steps, components, _ = self.probabilities.shape
        bins = [rng.choice(len(row), count, p=row) for step in self.probabilities for row in step]
        bins_SHK = np.transpose(bins).reshape(count, steps, components)
        return self._features(bins_SHK + rng.random(bins_SHK.shape))

    def _features(self, bins: Floats) -> Floats:
        written = bins.reshape(-1, bins.shape[-1]) * _SCALE_END / self.probabilities.shape[-1]
        return self._to_features(written).reshape(*bins.shape[:-1], -1)


class Forecaster(BaseEstimator):  # type: ignore[misc]
    """With `components=None` it forecasts each feature alone (vICL), and otherwise so many of their PCA's."""

    def __init__(
        self,
        model: str = SMALL_MODEL,
        components: int | None = None,
        *,
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        self.model = model
        self.components = components
        self.device = device
        self.precision = precision

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Read a trajectory TF. The scales and the PCA come from it alone, and then stay fixed."""
        context_TF = _checked(X, least_steps=2)
        if self.components is not None and self.components not in range(1, min(context_TF.shape) + 1):
            raise InputError(f"components must be None, or from 1 to {min(context_TF.shape)}.")
        if self.precision not in (precisions := ("auto", "fp32", "bf16")):
            raise unknown("precision", self.precision, precisions)
        reduction = [PCA(self.components, svd_solver="full")] if self.components else []
        self.scales_ = make_pipeline(StandardScaler(), *reduction, MinMaxScaler(_WRITTEN_RANGE)).fit(
            context_TF
        )
        self.n_features_in_ = context_TF.shape[1]
        self._numerals = numerals_of(self.model, self.device, self.precision)
        self._context = self._numerals.read(self._numbers(context_TF))
        return self

    def predict(self, horizon: int) -> Floats:
        """The mean HF of `forecast`."""
        return self.forecast(horizon).mean

    def forecast(self, horizon: int, feed: str = "mean", seed: int | None = None) -> Forecast:
        """The next steps. Each one's `mean`, `mode` or a `sample` is appended, as if it had happened."""
        self._check_fitted()
        if horizon < 1:
            raise InputError(f"horizon must be at least 1, not {horizon}.")
        rng = np.random.default_rng(seed)
        feeds: dict[str, Callable[[Floats], Tokens]] = {
            "mean": lambda step_K1V: np.rint(step_K1V @ np.arange(step_K1V.shape[-1])).astype(np.int64),
            "mode": lambda step_K1V: step_K1V.argmax(axis=-1),
            "sample": lambda step_K1V: np.array([rng.choice(len(row), 1, p=row) for row in step_K1V[:, 0]]),
        }
        if feed not in feeds:
            raise unknown("feed", feed, feeds)
        read = self._context
        steps = [self._numerals.after(self._context)]
        while len(steps) < horizon:
            read = self._numerals.read(feeds[feed](steps[-1]), read)
            steps.append(self._numerals.after(read))
        return self._forecast(steps)

    def one_step_ahead(self, X: ArrayLike) -> Forecast:
        """A forecast of each row of `X`, which goes on from the fitted steps, from the rows before it."""
        self._check_fitted()
        later_HF = _checked(X, least_steps=1)
        steps = [self._numerals.after(self._context)]
        if later_HF.shape[1] != self.n_features_in_:
            raise InputError(f"X has {later_HF.shape[1]} features, and fit was given {self.n_features_in_}.")
        if len(later_HF) > 1:
            read = self._numerals.read(self._numbers(later_HF[:-1]), self._context)
            steps.append(self._numerals.after(read, len(later_HF) - 1))
        return self._forecast(steps)

    def _check_fitted(self) -> None:
        if not hasattr(self, "scales_"):
            raise InputError("call fit with a trajectory first.")

    def _numbers(self, steps_TF: Floats) -> Tokens:
        """KT. What leaves the scale is written as its end."""
        values = self._numerals.values
        bins_TK = np.floor(self.scales_.transform(steps_TF) * values / _SCALE_END + 1e-6)
        return np.asarray(bins_TK.clip(0, values - 1).T, np.int64)

    def _forecast(self, steps_KHV: list[Floats]) -> Forecast:
        scales = self.scales_
        # A component that never varied has no scale of its own, so it keeps its one value.
        varies_K = scales[-1].data_range_ > 1e-9

        def to_features(written: Floats) -> Floats:
            return np.asarray(scales.inverse_transform(np.where(varies_K, written, _WRITTEN_RANGE[0])))

        return Forecast(np.hstack(steps_KHV).swapaxes(0, 1), to_features)


def hindcast(forecaster: Forecaster, window_TF: Floats, point: str) -> Floats:
    """The `mean` or `mode` TF of what follows each step, by vICL.

    As in the paper's SAC, the scales come from the whole window. So it is no measure of accuracy.
    """
    columns = []
    for series_T1 in window_TF.T[..., None]:
        forecaster.fit(series_T1)
        steps_KTV = forecaster._numerals.roughly_after(forecaster._context, len(series_T1))
        columns.append(getattr(forecaster._forecast([steps_KTV]), point))
    return np.hstack(columns)


@lru_cache(maxsize=1)
def numerals_of(model: str, device: str, precision: str) -> Numerals:
    """Forecasters of the same model share it."""
    return Numerals(FrozenModel(model, "model", device, precision, for_numbers=True))


def _checked(X: ArrayLike, least_steps: int) -> Floats:
    try:
        steps = np.asarray(X, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"X must be an array of numbers: {error}") from error
    if steps.ndim != 2 or len(steps) < least_steps or not steps.size:
        raise InputError(
            f"X must be steps by features, with at least {least_steps} steps. It is {steps.shape}."
        )
    if not np.isfinite(steps).all():
        raise InputError(
            f"X has a value that is not finite, at step {np.argwhere(~np.isfinite(steps))[0, 0]}."
        )
    return steps

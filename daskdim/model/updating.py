"""Adds a labelled batch to the moments of a fitted model."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from daskdim.core import arguments
from daskdim.core.imputers import CovarianceImputer
from daskdim.core.moments import Moments
from daskdim.core.spectrum import Scaling
from daskdim.labelled.variables import Data, time_dimension
from daskdim.labelled.weights import sample_weights_of
from daskdim.model.base import Model
from daskdim.survey.updating import add_batch


def updated[Fitted: Model](
    model: Fitted,
    moments: Moments,
    scaling: Scaling,
    batch: Data,
    *,
    forget: float,
    half_life: float | None,
    sample_weights: xr.DataArray | None,
) -> tuple[Fitted, Moments, Scaling]:
    """The model with a new standardiser and report, and the moments and scaling of all its rows.

    Groups keep their offsets from the mean, so a drift moves them all alike.
    """
    forget = arguments.between("forget", forget, 0, 1, or_high=True)
    half_life = np.inf if half_life is None else arguments.between("half_life", half_life, 0, np.inf)
    samples = model._samples(batch)
    if np.isfinite(half_life) and len(samples.dims) > 1:
        samples = model._samples(batch, _oldest_first(batch, samples.dims, model._report["dims"]))
    source = replace(samples.source, weights=sample_weights_of(sample_weights, samples))
    standardiser = model._standardiser
    moments, counts = add_batch(moments.faded(forget), standardiser, source, half_life)

    rounding = source.rounding[standardiser.columns] if counts["rows_used"] else 0
    scaling = replace(scaling, rounding=np.maximum(scaling.rounding, rounding))
    standardiser = replace(standardiser, mean=moments.mean, scale=scaling.factors(moments.mean, moments.variance))
    if isinstance(imputer := standardiser.imputer, CovarianceImputer):
        imputer = CovarianceImputer(moments.mean, moments.covariance, imputer.count + counts["rows_used"])
        standardiser = replace(standardiser, imputer=imputer)
    report = model._report | {key: model._report.get(key, 0) + count for key, count in counts.items()}
    return replace(model, _standardiser=standardiser, _report=report), moments, scaling


def _oldest_first(batch: Data, dims: tuple[Hashable, ...], fitted: Sequence[Hashable]) -> list[Hashable]:
    """The order of the sample dimensions in which rows age: time, then as in the fit, then by name."""
    time = time_dimension(batch, dims)
    return sorted(dims, key=lambda dim: (dim != time, [*fitted, dim].index(dim), str(dim)))

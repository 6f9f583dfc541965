"""How like a target's signature each sample is."""

from dataclasses import replace
from functools import partial

import numpy as np
import xarray as xr

from daskdim.core.standardiser import RowMap, Standardiser
from daskdim.distance.features import FeatureForm
from daskdim.labelled.layout import Layout
from daskdim.labelled.samples import Samples


def cosines(
    samples: Samples, targets: Samples, centring: Standardiser, form: FeatureForm, layout: Layout
) -> xr.DataArray:
    """Between each sample and each target, along the dimensions of both."""
    if clash := [dim for dim in targets.dims if dim in samples.dims]:
        raise ValueError(
            f"The target and the data both have the dimension {clash[0]!r}. Average the target over it, "
            f"or rename it for one result each: target.rename({{{clash[0]!r}: 'target'}})."
        )
    shape = targets.source.shape
    in_memory = replace(targets.source, arrays=tuple(np.asarray(array[()]) for array in targets.source.arrays))
    values = in_memory.read(tuple(slice(0, size) for size in shape))
    if (lacking := centring.columns & ~np.isfinite(values).all(axis=0)).any():
        raise ValueError(
            f"The target lacks {lacking.sum():,} of the features, such as {layout.feature_names()[lacking][0]}. "
            "Fill them in, or fit the model on the features that the target has."
        )
    function = partial(form.cosines, centring.standardise(values, float), shape)
    numbers = {str(dim): np.arange(size) for dim, size in zip(targets.dims, shape)}
    found = samples.map("match", RowMap(centring, function, samples.source.dtype, form.axes.dtype, shape), numbers)
    labels = targets.coords().to_dataset()
    others = [name for name, coord in labels.variables.items() if not coord.dims or name in samples.data.coords]
    return found.drop_vars(list(numbers)).assign_coords(labels.drop_vars(others).coords)

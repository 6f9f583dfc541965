"""The arguments that every fit shares, checked and turned into a source of rows."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict

import numpy as np
import xarray as xr

from daskdim.blocks.source import Source
from daskdim.core import arguments
from daskdim.core.rows import Array
from daskdim.core.spectrum import Scaling
from daskdim.labelled.groups import By, Grouping
from daskdim.labelled.layout import Layout
from daskdim.labelled.samples import Samples
from daskdim.labelled.variables import Data, Names, select
from daskdim.labelled.weights import feature_weights_of, sample_weights_of
from daskdim.survey import trimming
from daskdim.survey.gaps import FEWEST_ROWS, Missing
from daskdim.survey.route import take_survey
from daskdim.survey.survey import Survey, SurveyOptions

Trim = Literal["auto"] | float
FeatureWeights = xr.DataArray | Mapping[Any, Any] | None

_SPECTRAL_NAMES = {"band", "bands", "channel", "channels", "wavelength", "variable", "feature", "features"}


class FitOptions(TypedDict, total=False):
    """The arguments of every fit.

    Attributes:
        feature_dims: The feature dimensions, as the other way to say `dims`.
        variables: The variables to use. By default, every numeric one that has all sample
            dimensions, less CF bounds, flags and grid mappings.
        standardize: Divide each feature by its standard deviation. True by default.
        missing: What to do about gaps outside the masks: "estimate" them from the sample's other features,
            "omit" the sample, "drop" the feature, fill in the "mean", or "raise". The default, "auto",
            estimates, and leaves out only samples and features that are nearly all gaps.
        trim: Keeps outliers out of the fit. The default, "auto", leaves out the few wild rows that would set
            a scale or an axis. A share leaves out that many of the highest scorers, and 0 keeps all rows.
        by: A coordinate's name, such as "time.month", or a DataArray over sample dimensions. Each of its
            groups is centred on its own mean.
        sample_weights: Weights over some sample dimensions. A sample of weight 0 is left out.
        feature_weights: Weights on the features' variances, over some feature dimensions, or a
            mapping from variable names to such weights.
        random_state: The seed, 0 by default.
        progress: Whether to show progress. By default, for long work on a terminal or in a notebook.
    """

    feature_dims: Names | None
    variables: Names | None
    standardize: bool
    missing: Missing
    trim: Trim
    by: By
    sample_weights: xr.DataArray | None
    feature_weights: FeatureWeights
    random_state: int
    progress: bool | None


@dataclass(frozen=True, eq=False)
class FitInput:
    """Data that is ready to be fitted. Nothing of it has been read yet."""

    layout: Layout
    samples: Samples
    source: Source
    options: SurveyOptions
    trim: Trim
    facts: dict[str, Any]

    @staticmethod
    def of(data: Data, dims: Names | None, options: Mapping[str, Any]) -> FitInput:
        """From a fit's arguments by name, of which those of `FitOptions` are read."""
        standardize = arguments.flag("standardize", options["standardize"])
        missing = arguments.choice("missing", options["missing"], Missing)
        seed = arguments.count("random_state", options["random_state"], least=0)
        trim, by = _checked_trim(options["trim"]), options["by"]
        if isinstance(data, xr.Dataset) and isinstance(name := getattr(by, "name", by), str) and name in data.data_vars:
            data = data.set_coords(name)  # so that the groups are no feature
        sample_dims, variables, skipped = select(data, dims, options["feature_dims"], options["variables"])
        layout = Layout.of(data, variables, sample_dims)
        if not standardize:
            layout.require_known_scales()
        samples = layout.match(data, sample_dims)
        _check_shape(samples)
        source = replace(samples.source, weights=sample_weights_of(options["sample_weights"], samples))
        rounding = source.rounding
        if by is not None:
            grouping = Grouping.of(by, data, sample_dims)
            layout, source = replace(layout, grouping=grouping), _grouped(source, grouping.codes(data, samples.dims))
            rounding = np.maximum(rounding, np.finfo(source.dtype).eps)  # centred integers are floats
        scaling = Scaling(standardize, feature_weights_of(options["feature_weights"], data, layout), rounding)
        facts = {"dims": sample_dims, "skipped": skipped, "standardize": standardize, "trim": trim}
        facts |= {"by": layout.grouping and layout.grouping.name, "random_state": seed}
        survey_options = SurveyOptions(scaling, missing, seed, options["progress"], trims_wild=trim != 0)
        return FitInput(layout, samples, source, survey_options, trim, facts)

    def survey(self, *, by_share: bool = True, **needs: Any) -> Survey:
        """The first pass, with the `SurveyOptions` that the method needs.

        Without `by_share`, it leaves out wild rows alone, and any share in `trim` is the caller's to see to.
        """
        options = replace(self.options, **needs)
        if by_share and self.trim != "auto" and self.trim > 0:
            size = max(options.sample_size, trimming.rows_to_sample(self.source.n_features))
            survey = trimming.trimmed(take_survey(self.source, replace(options, sample_size=size)), self.trim)
        else:
            survey = take_survey(self.source, options)
        return replace(survey, report=survey.report | self.facts)


def _checked_trim(trim: Any) -> Trim:
    if isinstance(trim, str):
        return arguments.choice("trim", trim, Literal["auto"])
    return 0.0 if trim == 0 else arguments.between("trim", trim, 0, 0.5, or_high=True)


def _grouped(source: Source, codes: Array) -> Source:
    """A sample of no group is masked."""
    if (codes < 0).any():
        source = replace(source, weights=(codes >= 0) * (1.0 if source.weights is None else source.weights))
    return replace(source, groups=codes)


def _check_shape(samples: Samples) -> None:
    count, width, dims = samples.source.n_samples, samples.source.n_features, samples.dims
    named = repr(dims[0] if len(dims) == 1 else dims)
    question = f"dims={named} makes {count:,} samples of {width:,} features. Was feature_dims={named} meant?"
    if count < FEWEST_ROWS:
        raise ValueError(f"Too few rows: a fit needs at least {FEWEST_ROWS} samples, and {question}")
    if width == 0:
        raise ValueError("The data has no features: one of its feature dimensions has length 0.")
    spectral = any(str(dim).lower() in _SPECTRAL_NAMES for dim in dims)
    if width > 1000 * count and (spectral or (count < 10 and width > 10_000 * count)):
        warnings.warn(question, stacklevel=4)

"""Chooses between the tall and the wide survey."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from daskdim.blocks.source import Source
from daskdim.core.rows import Array
from daskdim.survey import survey
from daskdim.survey.survey import Survey, SurveyOptions
from daskdim.survey.tall import survey_tall
from daskdim.survey.wide import survey_wide


def take_survey(source: Source, options: SurveyOptions) -> Survey:
    wide = source.n_features > max(survey.WIDE, source.n_samples)
    return (survey_wide if wide else survey_tall)(source, options)


def survey_only(first: Survey, keep: Callable[[Array], Array]) -> Survey:
    """The survey again, of just the rows that `keep` marks, from their values in `first.blocks`."""
    if first.route == "wide":  # those values are coordinates, and the sample holds every row
        source = first.source.only(first.sample.positions[keep(first.sample.values)])
    else:
        source = first.source.keeping(keep)
    again = take_survey(source, replace(first.options, trims_wild=False))
    features = replace(again.features, wild_beyond=None)
    if np.array_equal(features.columns, first.features.columns):
        features = replace(features, wild_beyond=first.features.wild_beyond)
    if first.features.offsets is not None and features.offsets is not None:  # the source was centred already
        more = np.zeros_like(first.features.offsets)
        more[: len(features.offsets)] = np.nan_to_num(features.offsets)
        features = replace(features, offsets=first.features.offsets + more)
    counts = {key: first.report[key] for key in ("rows_masked", "rows_omitted", "rows_wild")}
    counts["rows_trimmed"] = first.report["rows_trimmed"] + first.n_rows - again.n_rows
    return replace(again, features=features, report=first.report | again.report | counts)

"""Chooses between the tall and the wide survey."""

from __future__ import annotations

from daskdim.passes import survey
from daskdim.passes.source import Source
from daskdim.passes.survey import Needs, Settings, Survey
from daskdim.passes.tall import survey_tall
from daskdim.passes.wide import survey_wide


def take_survey(source: Source, settings: Settings, needs: Needs) -> Survey:
    wide = source.n_features > max(survey.WIDE, source.n_samples)
    return (survey_wide if wide else survey_tall)(source, settings, needs)

"""Thins a long archive of few features, in which the nearest rows would be too near to show a slope."""

from dataclasses import replace
from functools import partial

from daskdim.blocks.blocks import Blocks
from daskdim.blocks.source import KEPT_BYTES
from daskdim.core.rows import Rows, thin
from daskdim.projection.nndim.plan import Plan
from daskdim.survey.survey import Survey


def with_candidates_only(survey: Survey, plan: Plan) -> Survey:
    """The survey with a uniform share of each block, which holds its sample. If that is small, it is read just once."""
    share = plan.candidates / survey.n_rows
    keep = partial(thin, share, plan.seed)
    if 2 * share * survey.source.bytes_to_keep > KEPT_BYTES:  # joining the parts copies them
        return replace(survey, blocks=survey.blocks.changed("thin", keep))
    rows = survey.blocks.reduce("candidates", keep, Rows.concatenate, release=True)
    return replace(survey, blocks=Blocks.holding([rows], survey.options.progress))

"""The metrics by name, and how their detectors meet the survey and the blocks."""

from typing import Any, Literal

import numpy as np

from daskdim.blocks.execution import in_threads
from daskdim.blocks.source import Source
from daskdim.core.standardiser import RowMap, Standardiser
from daskdim.distance.detector import Baseline, Detector, DistanceOptions, Facts
from daskdim.distance.features import Scorer
from daskdim.distance.neighbour_scores import NeighbourScore
from daskdim.distance.quadratic import Quadratic
from daskdim.distance.simplices import Simplices
from daskdim.distance.watch import Watch
from daskdim.survey.survey import Survey

DETECTORS: dict[str, type[Detector]] = {
    "simplicial": Quadratic,
    "minimal_variance": Quadratic,
    "mahalanobis": Quadratic,
    "euclidean": Quadratic,
    "knn": NeighbourScore,
    "slof": NeighbourScore,
}
# What editors and the command line offer.
MetricName = Literal["simplicial", "minimal_variance", "mahalanobis", "euclidean", "knn", "slof"]

FLOAT32_ELEMENTS = 1 << 18  # on fewer values float32 saves under a millisecond, and float64 repeats exactly


def detector_for(options: DistanceOptions) -> type[Detector]:
    if not isinstance(options.name, str) or options.name not in DETECTORS:
        raise ValueError(f"metric={options.name!r} is not known. Choose one of {', '.join(map(repr, DETECTORS))}.")
    return Simplices if options.name == "simplicial" and options.delta != 2 else DETECTORS[options.name]


def fit_detector(options: DistanceOptions, survey: Survey) -> tuple[Detector, Facts]:
    """The detector of the survey's coordinates, and what to report about it."""
    detector, require_memory = detector_for(options), survey.blocks.runner.require_memory
    wanted = detector.plan(options, survey.n_rows, survey.standardiser.width, require_memory)
    sample = survey.standardiser.encode_rows(survey.sample.take(slice(wanted)), float)
    return detector.fit(options, Baseline(survey.spectrum, sample, survey.options.seed, in_threads, require_memory))


def scorer_of(
    standardiser: Standardiser, detector: Detector, watch: Watch | None = None, *, for_flags: bool = True
) -> Scorer:
    """Scores `for_flags` allow for estimated gaps. Others are just those of the filled rows."""
    allows = for_flags and standardiser.imputer is not None and isinstance(detector, Quadratic)
    return Scorer(standardiser, detector if watch is None else watch.quadratic, watch, allows)


def scoring(scorer: Scorer, source: Source | None = None) -> RowMap:
    """Scores the raw rows of `source`, in their type. Without a source, in float64."""
    standardiser, detector = scorer.standardiser, scorer.detector
    dtype: Any = float if source is None else source.dtype
    is_large = source is not None and source.n_samples * source.n_features >= FLOAT32_ELEMENTS
    # A residual is a small difference of large lengths.
    precision = detector.precision(np.dtype(dtype)) if is_large and not standardiser.residual else np.dtype(float)
    return RowMap(
        standardiser,
        scorer,
        dtype,
        precision,
        shape=detector.weights.shape[1:] if isinstance(detector, Quadratic) and scorer.watch is None else (),
        tile_elements=detector.tile_elements,
        is_costly=not isinstance(detector, Quadratic),
        with_gaps=scorer if scorer.allows_for_gaps else None,
    )

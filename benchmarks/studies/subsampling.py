"""How far the scores from sampled simplices lie from the exact ones."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

import daskdim
from benchmarks.studies.datasets import DEGENERATE_SPECTRA, gaussian, labelled
from benchmarks.studies.tables import print_table

COUNTS = (100, 1000, 10_000)
REFERENCE_COUNT = 200_000
ALMOST_TWO = 2 + 1e-9  # delta = 2 itself takes the closed form, and samples nothing


def main() -> None:
    rng, records = np.random.default_rng(0), []
    for name, spectrum in DEGENERATE_SPECTRA.items():
        rows = labelled(gaussian(spectrum, 500, rng)[0])
        for order in (3, 4):
            score = partial(daskdim.score, rows, "sample", order=order, standardize=False)
            references = {ALMOST_TWO: score(), 1: score(delta=1, n_simplices=REFERENCE_COUNT, random_state=1)}
            for delta, reference in references.items():
                for count in COUNTS:
                    sampled = score(delta=delta, n_simplices=count)
                    errors = abs(sampled / reference - 1)
                    records.append(
                        {
                            "δ": round(delta),
                            "simplices": count,
                            "spectrum": name,
                            "median error": float(errors.median()),
                            "99th percentile of error": float(errors.quantile(0.99)),
                            "1 - rank correlation": 1 - spearmanr(sampled, reference).statistic,
                        }
                    )
    worst = pd.DataFrame(records).groupby(["δ", "simplices"]).max(numeric_only=True)
    print_table("Relative error of 500 rows' scores: the worst of three spectra at orders 3 and 4", worst, digits=4)


if __name__ == "__main__":
    main()

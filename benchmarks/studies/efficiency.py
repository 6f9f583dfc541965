"""The variance of Gaussian rows' scores at each order, over that of the Mahalanobis distance."""

import numpy as np
import pandas as pd

import daskdim
from benchmarks.studies.datasets import DEGENERATE_SPECTRA, gaussian, labelled
from benchmarks.studies.tables import print_table

PAPER_SPECTRA = {
    "1": np.array([10, 7, 6, 5, 4, 3, 2, 1, 1, 1]),
    "2": np.array([10, 4, 3, 2, 1, 1, 1, 1, 1, 1]),
    "3": np.array([10, 5, 3, 2, 1, 1, 1, 1, 1, 0]),
}
ORDERS = (1, 2, 3, 4, 5, 7, 9)


def main() -> None:
    rng, records = np.random.default_rng(0), []
    for name, spectrum in (PAPER_SPECTRA | DEGENERATE_SPECTRA).items():
        rows = labelled(gaussian(spectrum, 500, rng)[0])
        for metric in ("simplicial", "minimal_variance"):
            model = daskdim.fit_distance(rows, "sample", metric=metric, standardize=False)
            values = model.efficiencies(ORDERS).to_series().add_prefix("k = ")
            records.append({"spectrum": name, "rank": model.report["rank"], "metric": metric, **values})
    print_table("Efficiency, on 500 rows", pd.DataFrame(records).set_index("spectrum"), digits=2)


if __name__ == "__main__":
    main()

"""The distances as monitors of sensors, of a simulated plant and of the climate, beside PCA's T² and Q."""

import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.preprocessing import StandardScaler

import daskdim
from benchmarks.studies.datasets import data_folder, labelled
from benchmarks.studies.tables import print_table

FALSE_ALARMS = 0.01
NOISE = 0.1
FAULT_START = 160  # the step at which each of the plant's faults begins

Monitor = Callable[[np.ndarray], np.ndarray]


def monitors(normal: np.ndarray) -> dict[str, Monitor]:
    """Each scores new rows, after a fit to the `normal` ones."""
    models = {
        "with a threshold": daskdim.fit_distance(labelled(normal), "sample", contamination=FALSE_ALARMS),
        "one order": daskdim.fit_distance(labelled(normal), "sample"),
        "Mahalanobis": daskdim.fit_distance(labelled(normal), "sample", metric="mahalanobis"),
    }
    scaler, forest = StandardScaler().fit(normal), IsolationForest(random_state=0).fit(normal)
    pca = PCA(0.9).fit(scaler.transform(normal))

    def t_squared(rows: np.ndarray) -> np.ndarray:
        return pca.transform(scaler.transform(rows)) ** 2 @ (1 / pca.explained_variance_)

    def q(rows: np.ndarray) -> np.ndarray:
        scaled = scaler.transform(rows)
        return np.sum((scaled - pca.inverse_transform(pca.transform(scaled))) ** 2, axis=1)

    own = {name: lambda rows, model=model: model.score(labelled(rows)).to_numpy() for name, model in models.items()}
    return own | {"PCA's T²": t_squared, "PCA's Q": q, "isolation forest": lambda rows: -forest.score_samples(rows)}


def detected(normal: np.ndarray, later: np.ndarray, faulty: np.ndarray) -> pd.Series:
    """The share of `faulty` rows above the level that 1% of the `later` normal ones exceed."""
    found = monitors(normal)
    return pd.Series({name: np.mean(f(faulty) > np.quantile(f(later), 1 - FALSE_ALARMS)) for name, f in found.items()})


def sensors(seed: int, *counts: int) -> list[np.ndarray]:
    """Tables of 12 sensors that follow 3 factors."""
    rng = np.random.default_rng(seed)
    mixing = rng.standard_normal((3, 12))
    return [rng.standard_normal((count, 3)) @ mixing + rng.normal(0, NOISE, (count, 12)) for count in counts]


def biased_sensor(seed: int) -> pd.Series:
    normal, later, faulty = sensors(seed, 3000, 6000, 1200)
    return detected(normal, later, faulty + 9 * NOISE * np.tile(np.eye(12), (100, 1)))


def false_alarms_with_gaps() -> pd.DataFrame:
    rng, (normal, later), records = np.random.default_rng(0), sensors(0, 20_000, 40_000), {}
    for name, options in {
        "default": {},
        "Mahalanobis": {"metric": "mahalanobis"},
        "background": {"background": {"sample": 41}},
    }.items():
        model = daskdim.fit_distance(labelled(normal), "sample", contamination=FALSE_ALARMS, **options)
        gappy = {gaps: np.where(np.argsort(rng.random(later.shape)) < gaps, np.nan, later) for gaps in (0, 1, 3, 6, 8)}
        records[name] = {
            f"{gaps} missing": 100 * float(model.flag(labelled(rows)).mean()) for gaps, rows in gappy.items()
        }
    return pd.DataFrame(records).T.rename_axis("model")


def el_nino(sst: xr.DataArray) -> pd.DataFrame:
    options = {"dims": "time", "by": "time.month", "feature_weights": np.cos(np.deg2rad(sst.lat))}
    ranks = {}
    for standardize in (True, False):
        scores = {
            "outliers": daskdim.outliers(sst, standardize=standardize, **options).score,
            "one order": daskdim.score(sst, standardize=standardize, **options),
            "Euclidean": daskdim.score(sst, standardize=standardize, metric="euclidean", **options),
        }
        ranks[standardize] = {
            name: int((each >= each.sel(time="2015-12").item()).sum()) for name, each in scores.items()
        }
    return pd.DataFrame(ranks).T.rename_axis("standardize")


def main() -> None:
    folder = data_folder(__doc__, "series/tennessee_eastman.nc", "gridded/sst.mnmean.nc")
    warnings.simplefilter("ignore", daskdim.LeftOutWarning)
    plant = xr.load_dataset(folder / "series/tennessee_eastman.nc").astype(float)
    faulty = plant.test[1:, FAULT_START:].to_numpy().reshape(-1, plant.sizes["sensor"])
    shares = {
        "a biased sensor": pd.concat([biased_sensor(seed) for seed in range(10)], axis=1).mean(axis=1),
        "Tennessee Eastman": detected(plant.train.to_numpy(), plant.test[0].to_numpy(), faulty),
    }
    print_table("Faulty rows detected at 1% false alarms", pd.DataFrame(shares).rename_axis("detector"))
    print_table("Percent of normal rows flagged, where 1% was asked", false_alarms_with_gaps(), digits=2)
    print_table("The rank of December 2015", el_nino(xr.load_dataset(folder / "gridded/sst.mnmean.nc").sst))


if __name__ == "__main__":
    main()

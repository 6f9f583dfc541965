"""The distances on labelled scenes: anomalies beside RX, targets beside ACE, and change beside IR-MAD."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import spectral
import xarray as xr
from scipy import linalg, ndimage, stats
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score

import daskdim
from benchmarks.studies.datasets import data_folder
from benchmarks.studies.tables import print_table

SCENES = ("sandiego", "hydice_urban", "abu_urban2", "abu_airport1", "pavia_car", "sandiego_aircraft")
PIXELS = ("y", "x")
WIDTH = 21
IMPLANT = 0.2  # the most by which an implanted target changes a band


def precision(truth: xr.DataArray, scores: xr.DataArray | np.ndarray) -> float:
    """Over the pixels that have a label."""
    labels = np.ravel(truth)
    return average_precision_score(labels[labels >= 0], np.ravel(scores)[labels >= 0])


def anomalies(scene: xr.Dataset) -> dict[str, float]:
    cube, values = scene.cube, scene.cube.to_numpy().astype(float)
    rows = values.reshape(-1, values.shape[-1])
    scores = {
        f"outliers, background={WIDTH}": daskdim.outliers(cube, PIXELS, background=WIDTH).score,
        "outliers": daskdim.outliers(cube, PIXELS).score,
        "score": daskdim.score(cube, PIXELS),
        "RX": spectral.rx(values),
        "local RX": spectral.rx(values, window=(7, WIDTH), cov=spectral.calc_stats(values).cov),
        "isolation forest": -IsolationForest(random_state=0).fit(rows).score_samples(rows),
    }
    return {name: precision(scene.label, score) for name, score in scores.items()}


def widths(scene: xr.Dataset) -> dict[int, float]:
    found = {width: daskdim.outliers(scene.cube, PIXELS, background=width) for width in (7, 11, 15, 21, 31, 51)}
    return {width: precision(scene.label, each.score) for width, each in found.items()}


def with_wild_pixels(scene: xr.Dataset) -> dict[str, float]:
    """The most that 8 wild pixels move the other pixels' average precision."""
    rng, moves = np.random.default_rng(0), {}
    cube = scene.cube.astype(np.float32)
    places = np.unravel_index(rng.choice(np.flatnonzero(scene.label == 0), 8, replace=False), scene.label.shape)
    truth = scene.label.to_numpy().astype(int)
    truth[places] = -1
    for name, width in ("outliers", None), (f"background={WIDTH}", WIDTH):
        clean, changes = precision(truth, daskdim.outliers(cube, PIXELS, background=width).score), []
        for value, bands in (65535, slice(None)), (-9999, slice(None)), (65535, 7), (1e20, 7):
            spoilt = cube.copy()
            spoilt.data[(*places, bands)] = value
            changes.append(precision(truth, daskdim.outliers(spoilt, PIXELS, background=width).score) - clean)
        moves[name] = max(changes, key=abs)
    return moves


def implanted(cube: xr.DataArray) -> dict[str, float]:
    """Twenty targets of 2 x 2 pixels, each the local spectrum times its own smooth wave."""
    rng, values = np.random.default_rng(0), cube.to_numpy().astype(float)
    truth, across = np.zeros(values.shape[:2], int), np.linspace(0, 2 * np.pi, values.shape[-1])
    for y, x in rng.integers(0, np.subtract(truth.shape, 2), (20, 2)):
        values[y : y + 2, x : x + 2] *= 1 + IMPLANT * np.sin(rng.uniform(0.3, 1.5) * across + rng.uniform(0, 2 * np.pi))
        truth[y : y + 2, x : x + 2] = 1
    return anomalies(xr.Dataset({"cube": cube.copy(data=values), "label": (PIXELS, truth)}))


def targets(scene: xr.Dataset) -> list[dict[str, float]]:
    """How well each aircraft's mean spectrum finds all of them."""
    aircraft, count = ndimage.label(scene.label, np.ones((3, 3)))
    model, values, records = daskdim.fit_distance(scene.cube, PIXELS), scene.cube.to_numpy().astype(float), []
    for number in range(1, count + 1):
        target = scene.cube.where(scene.label.copy(data=aircraft) == number).mean(PIXELS)
        scores = {f"match, order {order}": model.with_order(order).match(scene.cube, target) for order in (32, "auto")}
        scores["ACE"] = spectral.ace(values, target.to_numpy())
        scores["matched filter"] = spectral.matched_filter(values, target.to_numpy())
        records.append({name: precision(scene.label, score) for name, score in scores.items()})
    return records


def ir_mad(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Nielsen's (2007) iteratively reweighted multivariate alteration detection, for tables of pixels."""
    both, width, weights = np.hstack([before, after]), before.shape[1], np.ones(len(before))
    for _ in range(30):
        centred = both - np.average(both, axis=0, weights=weights)
        covariance = centred.T * weights @ centred / weights.sum()
        first, between, second = covariance[:width, :width], covariance[:width, width:], covariance[width:, width:]
        squares, left = linalg.eigh(between @ linalg.solve(second, between.T), first)
        right = linalg.solve(second, between.T @ left) / np.sqrt(squares)
        changes = centred[:, :width] @ left - centred[:, width:] @ right
        scores = changes**2 @ (0.5 / (1 - np.sqrt(squares)))
        weights = stats.chi2.sf(scores, width)
    return scores


def change(pair: xr.Dataset) -> pd.DataFrame:
    dates = pair.cube.astype(float)
    difference = ((dates - dates.mean(PIXELS)) / dates.std(PIXELS)).diff("time").squeeze("time")
    scores = {
        "score of the difference, trim=0.2": daskdim.score(difference, PIXELS, trim=0.2),
        "outliers of the difference": daskdim.outliers(difference, PIXELS).score,
        "both dates as features": daskdim.score(dates, PIXELS),
        "one date fitted, the other scored": daskdim.fit_distance(dates[0], PIXELS).score(dates[1]),
        "IR-MAD": ir_mad(*dates.to_numpy().reshape(2, -1, dates.sizes["band"])),
    }
    maps = {name: pair.label.copy(data=np.reshape(np.asarray(each), pair.label.shape)) for name, each in scores.items()}
    records = {
        name: {
            "by pixel": precision(pair.label, each),
            "after a 3 × 3 median": precision(pair.label, each.rolling(y=3, x=3, center=True, min_periods=1).median()),
        }
        for name, each in maps.items()
    }
    return pd.DataFrame(records).T.rename_axis("method")


def by_scene(records: dict[str, dict], *, with_mean: bool = True) -> pd.DataFrame:
    table = pd.DataFrame(records).T.rename_axis("scene")
    if with_mean:
        table.loc["mean"] = table.mean()
    return table


def main() -> None:
    names = (*SCENES, "indian_pines", "chiapas", "taizhou")
    folder: Path = data_folder(__doc__, *(f"gridded/{name}.nc" for name in names))
    warnings.simplefilter("ignore", daskdim.LeftOutWarning)
    spectral.settings.show_progress = False
    files = {name: xr.load_dataset(folder / "gridded" / f"{name}.nc") for name in names}
    print_table("Anomalies: average precision", by_scene({name: anomalies(files[name]) for name in SCENES}))
    print_table("By the window's width", by_scene({name: widths(files[name]) for name in SCENES}), digits=2)
    moves = {name: with_wild_pixels(files[name]) for name in SCENES}
    print_table("The largest change from 8 wild pixels", by_scene(moves, with_mean=False))
    others = {name: files[name].cube for name in ("indian_pines", "chiapas")} | {"taizhou": files["taizhou"].cube[0]}
    print_table("Implanted targets", by_scene({name: implanted(cube[:145, :145]) for name, cube in others.items()}))
    found = {f"{name} {i + 1}": each for name in SCENES[::5] for i, each in enumerate(targets(files[name]))}
    print_table("Targets: average precision", by_scene(found, with_mean=False))
    print_table("Change on Taizhou: average precision", change(files["taizhou"]), digits=4)


if __name__ == "__main__":
    main()

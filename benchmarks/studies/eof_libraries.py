"""How far daskdim's EOFs of sea surface temperature are from those of xeofs and eofs."""

import numpy as np
import pandas as pd
import xarray as xr
import xeofs
from eofs.standard import Eof

from benchmarks.studies.datasets import data_folder
from benchmarks.studies.tables import print_table

MODES, SHARE = 5, 0.9


def difference(ours: xr.DataArray, theirs: np.ndarray) -> str:
    """The largest one, relative to the largest value, with each mode's sign turned to agree."""
    first, second = (np.reshape(np.asarray(each), (len(each), -1)) for each in (ours, theirs))
    second = second * np.sign(np.nansum(first * second, axis=1, keepdims=True))
    return f"{np.nanmax(np.abs(first - second)) / np.nanmax(np.abs(first)):.0e}"


def main() -> None:
    folder = data_folder(__doc__, "gridded/sst.mnmean.nc")
    sst = xr.load_dataset(folder / "gridded/sst.mnmean.nc").sst.astype(float)
    anomalies = (sst.groupby("time.month") - sst.groupby("time.month").mean()).drop_vars("month")
    anomalies = anomalies.where(anomalies.std("time") > 1e-4)  # cells under ice have no correlation
    area, count = np.cos(np.deg2rad(sst.lat.astype(float))), sst.sizes["time"]
    options = {"dims": "time", "method": "pca", "standardize": False, "feature_weights": area}
    model = anomalies.dim.fit_projection(n_components=MODES, **options)
    rotated, unbiased = model.rotated(), model.eigenvalues * count / (count - 1)

    eofs = Eof(anomalies.to_numpy(), weights=np.sqrt(area.to_numpy())[:, None])
    plain = xeofs.single.EOF(MODES, solver="full").fit(anomalies, "time", weights=np.sqrt(area))
    turned = xeofs.single.EOFRotator(MODES, rtol=1e-13).fit(plain)

    def maps(array: xr.DataArray) -> np.ndarray:
        return array.reindex_like(sst).transpose("mode", ...).to_numpy()

    against_eofs = {
        "components": difference(model.components, np.ma.filled(eofs.eofs(neofs=MODES), np.nan)),
        "transform": difference(model.transform(anomalies).T, eofs.pcs(npcs=MODES).T),
        "eigenvalues × n / (n − 1)": difference(unbiased[:MODES], eofs.eigenvalues(MODES)),
        "explained_variance_ratio": difference(model.explained_variance_ratio, eofs.varianceFraction(MODES)),
        "correlations": difference(model.correlations, np.ma.filled(eofs.eofsAsCorrelation(MODES), np.nan)),
    }
    against_xeofs = {
        "components": difference(model.components, maps(plain.components())),
        "transform": difference(model.transform(anomalies).T, maps(plain.scores())),
        "eigenvalues × n / (n − 1)": difference(unbiased[:MODES], plain.explained_variance()),
        "explained_variance_ratio": difference(model.explained_variance_ratio, plain.explained_variance_ratio()),
        "rotated components": difference(rotated.components, maps(turned.components())),
        "rotated transform": difference(rotated.transform(anomalies).T, maps(turned.scores())),
        "rotated shares": difference(rotated.explained_variance_ratio, turned.explained_variance_ratio()),
    }
    table = pd.DataFrame({"eofs": against_eofs, "xeofs": against_xeofs}).rename_axis("result")
    print_table(f"Largest relative difference over {MODES} modes", table)

    is_distinct = -np.diff(eofs.eigenvalues()) > eofs.northTest()[:-1]
    counts = {
        "distinct by North's rule": (model.n_significant, int(np.argmin(is_distinct))),
        f"holding {SHARE:.0%}": (
            anomalies.dim.fit_projection(n_components=SHARE, **options).n_components,
            int(np.argmax(np.cumsum(eofs.varianceFraction()) >= SHARE)) + 1,
        ),
    }
    print_table("Numbers of modes", pd.DataFrame(counts, ["daskdim", "from eofs"]).T.rename_axis("modes"))


if __name__ == "__main__":
    main()

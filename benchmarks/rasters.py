"""Projects a GeoTIFF to a GeoTIFF, beside merely reading it as often and writing as much.

python -m benchmarks.rasters FOLDER [SIDE]
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import rasterio

BANDS, COMPONENTS, TILE = 6, 3, 512

# rioxarray on Dask: the readings of a fit, and a last one that writes as many float32 bands as the projection has.
PEER = f"""
import sys, threading, rioxarray
scene = rioxarray.open_rasterio(sys.argv[1], masked=True, lock=False, chunks=dict(band=-1, y=1024, x=1024))
for _ in range(int(sys.argv[3]) - 1):
    scene.data.map_blocks(lambda block: block[:1, :1, :1].copy()).compute()
scene[:{COMPONENTS}].drop_encoding().rio.to_raster(sys.argv[2], tiled=True, lock=threading.Lock())
"""


def make_scene(path: Path, side: int) -> None:
    """Five kinds of cover with correlated noise, as int16 with a margin of nodata."""
    rng = np.random.default_rng(0)
    mixing, covers = rng.normal(size=(BANDS, BANDS)).astype("f4"), 4 * rng.normal(size=(5, BANDS)).astype("f4")
    profile = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 4e6), "nodata": -9999}
    profile |= {"tiled": True, "blockxsize": TILE, "blockysize": TILE, "dtype": "int16"}
    with rasterio.open(path, "w", "GTiff", side, side, BANDS, **profile) as file:
        for _, window in file.block_windows(1):
            shape = (window.height, window.width)
            pixels = rng.standard_normal((*shape, BANDS), "f4") @ mixing + covers[rng.integers(5, size=shape)]
            pixels = (100 * pixels + 3000).astype("int16")
            pixels[:, : max(0, side // 30 - window.col_off)] = -9999
            file.write(pixels.transpose(2, 0, 1), window=window)


def measured(output: Path, *arguments: object) -> tuple[float, float, float, int]:
    """The seconds, CPU seconds, peak GB and bytes read of a fresh Python process, on Linux."""
    output.unlink(missing_ok=True)
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], env=os.environ | {"GDAL_CACHEMAX": "64"})
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # its counters last until it is reaped
    seconds, read = time.perf_counter() - start, int(Path(f"/proc/{process.pid}/io").read_text().split()[1])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"The job failed with status {status}.")
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6, read


def main(folder: str, side: str = "10000") -> None:
    scene, output = Path(folder) / f"scene-{side}.tif", Path(folder) / "projected.tif"
    if not scene.exists():
        with rasterio.Env(GDAL_CACHEMAX=1 << 26):  # a child's peak memory starts from its parent's
            make_scene(scene, int(side))
    print("| Options | Readings | Peak GB | CPU seconds | Peer's | Ratio | Seconds | Peer's | Ratio |")
    for options in ("--method pca", "--method nndim"):
        job = ("project", scene, output, "-d", "y,x", "-n", COMPONENTS, *options.split())
        seconds, cpu, peak, read = measured(output, "-m", "daskdim", *job)
        readings = round(read / scene.stat().st_size)
        peer, peer_cpu, *_ = measured(output, "-c", PEER, scene, output, readings)
        figures = " | ".join(f"{each:.1f}" for each in (cpu, peer_cpu, cpu / peer_cpu, seconds, peer, seconds / peer))
        print(f"| {options} | {readings} | {peak:.2f} | {figures} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Times each case beside its peer, in separate processes and taking turns, and prints Markdown tables."""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path

from benchmarks.speed.cases import CASES, Case, File
from benchmarks.speed.stores import Scene, Store

Data = Store | Scene | File
Run = tuple[str, Data]

HEADER = """\
| Job | Data | Peer | Job, s | Peer, s | One reading, s | Beside the peer | Target | Job's peak, GB | Peer's, GB |
| --- | --- | --- | ---: | ---: | ---: | --- | --- | ---: | ---: |"""
SLOW_SECONDS = 40  # a job that takes longer is run only once


def runs_of(case: Case) -> list[Run]:
    """The job, its peer, and for a store the time just to read it."""
    floor: list[Run] = [("read", case.data)] if not isinstance(case.data, File) else []
    return [(case.job, case.data), (case.peer, case.peer_data or case.data), *floor]


def measure(job: str, data: Data, stores: Path, folder: Path) -> tuple[float, float] | None:
    """Seconds and peak bytes, or None if the job fails."""
    if isinstance(data, File):
        place = [str(folder / "gridded" / data.name), data.variable, data.dims]
    else:
        with ProcessPoolExecutor(1) as maker:  # a child inherits its parent's peak, so keep that low
            place = [str(maker.submit(data.make, stores).result()), data.variable, data.dims]
    done = subprocess.run([sys.executable, "-m", "benchmarks.speed.jobs", job, *place], capture_output=True, text=True)
    result = None if done.returncode else tuple(json.loads(done.stdout.splitlines()[-1]))
    print(f"{job} on {data}: {result or done.stderr.splitlines()[-1:]}", file=sys.stderr)
    return result


def row(case: Case, results: dict[Run, list[tuple[float, float] | None]]) -> str:
    def median(run: Run, column: int, unit: float) -> str:
        values = [result[column] / unit for result in results[run] if result]
        return f"{statistics.median(values):.2f}" if values else "failed"

    ours, peer, *floor = runs_of(case)
    ratios = [theirs[0] / own[0] for own, theirs in zip(results[ours], cycle(results[peer])) if own and theirs]
    ratio, target = statistics.median(ratios) if ratios else math.nan, ""
    if case.target is not None:
        target = f"{in_words(case.target)}: {'met' if ratio >= case.target else 'missed'}"
    cells = [
        *(str(case), median(ours, 0, 1), median(peer, 0, 1), median(floor[0], 0, 1) if floor else ""),
        *(f"**{in_words(ratio)}**" if ratios else "", target, median(ours, 1, 1e9), median(peer, 1, 1e9)),
    ]
    return f"| {' | '.join(cells)} |"


def in_words(speed: float) -> str:
    """From the peer's time over the job's."""
    factor = float(f"{max(speed, 1 / speed):.3g}")
    return f"{factor:g}× as {'fast' if speed >= 1 else 'long'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the data folder; without it, real files are skipped")
    parser.add_argument("--stores", type=Path, default=Path("output/stores"), help="holds 15 GB of generated stores")
    parser.add_argument("--rounds", type=int, default=3, help="for the cases with a target; the others run once")
    parser.add_argument(
        "--only",
        default="",
        help=f"a regular expression for 'group: job | data | peer'. The groups are {', '.join(CASES)}.",
    )
    options = parser.parse_args()
    groups = {
        name: [
            case
            for case in own
            if re.search(options.only, f"{name}: {case}") and (options.data or not isinstance(case.data, File))
        ]
        for name, own in CASES.items()
    }
    cases = [case for own in groups.values() for case in own]
    options.stores.mkdir(parents=True, exist_ok=True)
    measure("score, knn", Store(20_000, 8), options.stores, options.data)  # fills numba's cache
    measure("fit_projection", Store(100_000, 64), options.stores, options.data)
    results: dict[Run, list[tuple[float, float] | None]] = defaultdict(list)
    for turn in range(options.rounds):
        due = [case for case in cases if turn == 0 or case.target]
        # The reading goes first, so that the job and its peer both find the store in the page cache.
        for run in dict.fromkeys(run for case in due for run in reversed(runs_of(case))):
            if not any(result is None or result[0] > SLOW_SECONDS for result in results[run]):
                results[run].append(measure(*run, options.stores, options.data))
    for name in filter(groups.get, groups):
        print(f"\n{name}\n\n{HEADER}")
        print("\n".join(row(case, results) for case in groups[name]))


if __name__ == "__main__":
    main()

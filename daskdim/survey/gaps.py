"""What to do about missing values."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from daskdim.core.rows import Array

Missing = Literal["auto", "estimate", "omit", "drop", "mean", "raise"]

FEWEST_ROWS = 4  # nnDIM needs a pair of neighbours besides the query, and one row to spare
LEAST_KNOWN = 0.25  # under "auto", a sample with no more of its features would be mostly estimate
LEAST_SEEN = 0.1  # and a feature in fewer of the samples takes hundreds of iterations to estimate


@dataclass(frozen=True, eq=False)
class Census:
    """Counts of the unmasked `rows`, of the `complete` ones, and of the values `seen` for each feature."""

    rows: int
    complete: int
    seen: Array

    @property
    def has_gaps(self) -> bool:
        return self.complete < self.rows

    def choose(self, missing: Missing) -> tuple[Missing, Array]:
        """The policy that applies ("estimate", "omit", "drop" or "mean"), and the features that it keeps."""
        unmasked, whole = self.seen > 0, self.seen == self.rows
        if not self.has_gaps:
            return missing if missing in ("mean", "estimate") else "omit", unmasked
        choices = (
            f"missing='omit' keeps {self.complete:,} of {self.rows:,} samples, missing='drop' keeps "
            f"{whole.sum():,} of {unmasked.sum():,} features, missing='estimate' fills the gaps from each "
            "sample's other features, and missing='mean' with each feature's mean."
        )
        if missing == "raise":
            raise ValueError(f"The data has missing values outside its masks. Choose: {choices}")
        fewest = min(self.rows, max(FEWEST_ROWS, LEAST_SEEN * self.seen.max() if missing == "auto" else 0))
        columns = whole if missing == "drop" else unmasked if missing in ("omit", "mean") else self.seen >= fewest
        if (missing == "omit" and self.complete < FEWEST_ROWS) or not columns.any():
            raise ValueError(f"missing={missing!r} leaves too few usable rows or features: {choices}")
        if missing == "auto":
            return "drop" if np.array_equal(columns, whole) else "estimate", columns
        return missing, columns

    def report(self, policy: Missing, columns: Array, samples: int, used: int, filled: int) -> dict[str, Any]:
        """Of a fit that `used` so many of all the `samples`, and `filled` so many gaps."""
        kept, unmasked = int(columns.sum()), int((self.seen > 0).sum())
        return {
            "rows_used": used,
            "rows_masked": samples - self.rows,
            "rows_omitted": self.rows - used,
            "rows_trimmed": 0,
            "rows_wild": 0,
            "features_used": kept,
            "features_masked": len(self.seen) - unmasked,
            "features_dropped": unmasked - kept,
            "values_filled": filled,
            "missing": policy,
        }


def fewest_known(missing: Missing, n_features: int) -> int:
    """How many of the kept features a sample must have to be used, and to get an answer."""
    if missing == "auto":
        return int(LEAST_KNOWN * n_features) + 1
    return 1 if missing in ("estimate", "mean") else n_features


def require_rows(used: int, samples: int) -> None:
    if used < FEWEST_ROWS:
        raise ValueError(
            f"Too few usable rows: {used} of {samples:,} samples have enough values and a positive weight, and a fit "
            f"needs at least {FEWEST_ROWS}. Check the masks and `missing`, and that `dims` names the samples."
        )

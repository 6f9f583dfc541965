"""What to do about missing values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from daskdim.core.rows import Array

Missing = Literal["auto", "omit", "drop", "mean", "raise"]

FEWEST_ROWS = 4


@dataclass(frozen=True, eq=False)
class Census:
    """Counts of the unmasked `rows`, of the `complete` ones, and of the values `seen` for each feature."""

    rows: int
    complete: int
    seen: Array

    def choose(self, missing: Missing) -> Missing:
        """The policy that applies: "omit", "drop" or "mean"."""
        unmasked, whole = int((self.seen > 0).sum()), int((self.seen == self.rows).sum())
        if self.complete == self.rows:
            return "mean" if missing == "mean" else "omit"
        choices = (
            f"missing='omit' keeps {self.complete:,} of {self.rows:,} samples, missing='drop' keeps "
            f"{whole:,} of {unmasked:,} features, and missing='mean' fills the gaps with each feature's mean."
        )
        if missing == "auto" and 2 * self.complete >= self.rows:
            return "omit"
        if missing == "auto" and 2 * whole >= unmasked:
            return "drop"
        if missing in ("auto", "raise"):
            raise ValueError(f"The data has missing values outside its masks. Choose: {choices}")
        if (missing == "omit" and self.complete < FEWEST_ROWS) or (missing == "drop" and whole == 0):
            raise ValueError(f"missing={missing!r} leaves too few usable rows or features: {choices}")
        return missing

    def columns(self, policy: Missing) -> Array:
        """Which features the policy keeps."""
        return self.seen == self.rows if policy == "drop" else self.seen > 0

    def report(self, policy: Missing, samples: int) -> dict[str, Any]:
        used = self.complete if policy == "omit" else self.rows
        if used < FEWEST_ROWS:
            raise ValueError(
                f"Too few usable rows: {used} of {samples:,} samples have values and a positive weight, "
                f"and a fit needs at least {FEWEST_ROWS}. Check the masks, and that `dims` names the samples."
            )
        kept, unmasked = int(self.columns(policy).sum()), int((self.seen > 0).sum())
        return {
            "rows_used": used,
            "rows_masked": samples - self.rows,
            "rows_omitted": self.rows - used,
            "features_used": kept,
            "features_masked": len(self.seen) - unmasked,
            "features_dropped": unmasked - kept,
            "values_filled": self.rows * kept - int(self.seen.sum()) if policy == "mean" else 0,
            "missing": policy,
        }

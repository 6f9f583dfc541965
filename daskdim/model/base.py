"""What all fitted models share."""

import copy
import html
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from daskdim.core.rows import Array, Sized, State
from daskdim.core.standardiser import RowMap, Standardiser
from daskdim.io import model_files
from daskdim.io.locations import PathOrStore
from daskdim.io.messages import printable
from daskdim.io.model_format import checksum_of
from daskdim.labelled.layout import Layout
from daskdim.labelled.samples import Samples
from daskdim.labelled.variables import Data
from daskdim.survey.groups import centred

_NO_DATA = ("cell bounds", "grid mapping")  # nobody takes these for features


class LeftOutWarning(UserWarning):
    """A verb left samples, features or variables out of its fit."""


class Report(dict[str, Any]):
    """A dict that refuses changes. Unlike a mapping proxy, it can be pickled and written as JSON."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A report cannot be changed. Copy it with dict(report).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return Report, (dict(self),)


@dataclass(frozen=True, eq=False, repr=False)
class Model(Sized):
    """A fitted model. It never changes, and can be pickled and saved."""

    _layout: Layout
    _standardiser: Standardiser
    _report: dict[str, Any]

    @property
    def report(self) -> Mapping[str, Any]:
        """The rows and features used and left out, what was skipped, and what "auto" chose."""
        return Report(copy.deepcopy(self._report))

    @property
    def mean(self) -> Data:
        """Each feature's mean, in the form of the fitted data. With `by`, each group's, along a leading dimension."""
        grouping, offsets = self._layout.grouping, self._standardiser.offsets
        if grouping is None or offsets is None:
            return self._per_feature(self._standardiser.mean, units=True)
        means = self._standardiser.mean + offsets[:, self._standardiser.columns]
        return self._per_feature(means, (grouping.dim,), units=True).assign_coords({grouping.dim: grouping.labels})

    @property
    def scale(self) -> Data:
        """What each centred feature is divided by: its standard deviation, over the root of its weight."""
        return self._per_feature(1 / self._standardiser.scale)

    def save(self, path: PathOrStore, storage_options: Mapping[str, Any] | None = None) -> None:
        """Write the model as zarr, or as NetCDF if `path` ends in ".nc".

        An earlier model at `path` is replaced, and stays intact if the save fails. Anything else at
        `path` is refused.

        Args:
            path: A file path, an fsspec URL or a zarr store object, such as Icechunk's or obstore's.
            storage_options: Passed to fsspec.
        """
        model_files.save(type(self).__name__, self._state() | {"identity": self._identity}, path, storage_options)

    def _samples(self, data: Data, counted: Sequence[Hashable] | None = None) -> Samples:
        """The samples of `data`, with this model's features, as the standardiser takes them."""
        samples = self._layout.match(data, counted)
        grouping, offsets = self._layout.grouping, self._standardiser.offsets
        if grouping is None or offsets is None:
            return samples
        masked = np.flatnonzero(np.isnan(offsets[:, 0])).tolist()
        refusals = {group: grouping.refusal(grouping.labels[[group]]) for group in masked}
        source = replace(samples.source, groups=grouping.codes(data, samples.dims))
        return replace(samples, source=centred(source, offsets, refusals))

    def _uncentred(self, result: Data, like: Data) -> Data:
        """Rebuilt samples, moved back to the means of their groups in `like`."""
        grouping, offsets = self._layout.grouping, self._standardiser.offsets
        if grouping is None or offsets is None:
            return result
        samples = self._layout.match(result)
        source = centred(replace(samples.source, groups=grouping.codes(like, samples.dims)), -offsets)
        width, dtype, count = source.n_features, source.dtype, len(self._standardiser.mean)
        kept = Standardiser(self._standardiser.columns, np.zeros(count), np.ones(count))
        as_they_are = RowMap(kept, kept.spread, dtype, dtype, (width,))
        return self._layout.label_samples("reconstruction", replace(samples, source=source), as_they_are, units=True)

    def _say_what_was_left_out(self) -> None:
        """For a verb or a command, whose user may never see the report. Masks go without saying."""
        report = self._report
        trimmed, why = ("rows_wild", "with wild values") if report["trim"] == "auto" else ("rows_trimmed", "by `trim`")
        skipped = [f"{name!r} ({reason})" for name, reason in report["skipped"].items() if reason not in _NO_DATA]
        counts = {
            f"sample(s) {why}": report[trimmed],
            "sample(s) with gaps": report["rows_omitted"],
            "feature(s) with gaps or wild values": report["features_dropped"],
            f"variable(s): {', '.join(skipped)}": len(skipped),
        }
        if parts := [
            f"{count:,} {what}".replace("(s)", "s" * (count > 1), 1) for what, count in counts.items() if count
        ]:
            used = f"{report['rows_used']:,} samples of {report['features_used']:,} features"
            warnings.warn(f"The fit used {used}, and left out {'; '.join(parts)}.", LeftOutWarning, stacklevel=4)

    @cached_property
    def _identity(self) -> str:
        """Tells this fit from all others. It is saved, so it stays the same when the format changes."""
        return checksum_of(self._state())

    def _state(self) -> State:
        """What `save` stores. Each model adds its own parts, and reads them in `_from_state`."""
        return {"layout": self._layout.state(), "standardiser": self._standardiser.state(), "report": self._report}

    @classmethod
    def _from_state(cls, state: State) -> Model:
        raise NotImplementedError

    @staticmethod
    def _shared_parts(state: State) -> tuple[Layout, Standardiser, dict[str, Any]]:
        return Layout.from_state(state["layout"]), Standardiser.from_state(state["standardiser"]), state["report"]

    def __repr__(self) -> str:
        facts = self._summary()
        width = max(map(len, facts)) + 1
        lines = [f"  {key + ':':<{width}} {value}" for key, value in facts.items()]
        return "\n".join([f"<daskdim.{type(self).__name__}>", *map(printable, lines)])

    def _repr_html_(self) -> str:
        def table(facts: Mapping[str, Any]) -> str:
            cell = '<{0} style="text-align:left">{1}</{0}>'.format
            rows = (cell("th", html.escape(key)) + cell("td", html.escape(str(value))) for key, value in facts.items())
            return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"

        details = f"<details><summary>Report</summary>{table(self._report)}</details>"
        return f"<div><strong>daskdim.{type(self).__name__}</strong>{table(self._summary())}{details}</div>"

    def _summary(self) -> dict[str, str]:
        """The facts that the reprs show."""
        left_out = self._report["rows_masked"] + self._report["rows_omitted"] + self._report.get("rows_trimmed", 0)
        return {
            "features": f"{self._report['features_used']:,} from {self._layout}",
            "rows": f"{self._report['rows_used']:,} used, {left_out:,} left out",
        }

    def _per_feature(self, values: Array, dims: tuple[str, ...] = (), *, units: bool = False) -> Data:
        """Label a copy of `values` (*dims, kept features), numbering the leading dimensions from 0."""
        return self._layout.label_features(self._standardiser.spread(values.copy()), dims, units=units)

"""What all fitted models share."""

from __future__ import annotations

import copy
import html
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from daskdim.core.rows import Array, Sized, State
from daskdim.core.standardiser import Standardiser
from daskdim.io import model_files
from daskdim.io.locations import PathOrUrl
from daskdim.io.model_format import checksum_of
from daskdim.labelled.layout import Layout
from daskdim.labelled.samples import Samples
from daskdim.labelled.variables import Data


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
        """Each feature's mean, in the form of the fitted data."""
        return self._per_feature(self._standardiser.mean, units=True)

    @property
    def scale(self) -> Data:
        """What each centred feature is divided by: its standard deviation, over the root of its weight."""
        return self._per_feature(1 / self._standardiser.scale)

    def save(self, path: PathOrUrl, storage_options: Mapping[str, Any] | None = None) -> None:
        """Write the model as zarr, or as NetCDF if `path` ends in ".nc".

        An earlier model at `path` is replaced, and stays intact if the save fails. Anything else at
        `path` is refused.

        Args:
            path: A file path or an fsspec URL.
            storage_options: Passed to fsspec.
        """
        model_files.save(type(self).__name__, self._state() | {"identity": self._identity}, path, storage_options)

    def _samples(self, data: Data) -> Samples:
        """The samples of `data`, with this model's features, as the standardiser takes them."""
        return self._layout.match(data)

    def _say_what_was_left_out(self) -> None:
        """For a verb or a command, whose user may never see the report."""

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
        return "\n".join([f"<daskdim.{type(self).__name__}>", *lines])

    def _repr_html_(self) -> str:
        def table(facts: Mapping[str, Any]) -> str:
            cell = '<{0} style="text-align:left">{1}</{0}>'.format
            rows = (cell("th", html.escape(key)) + cell("td", html.escape(str(value))) for key, value in facts.items())
            return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"

        details = f"<details><summary>Report</summary>{table(self._report)}</details>"
        return f"<div><strong>daskdim.{type(self).__name__}</strong>{table(self._summary())}{details}</div>"

    def _summary(self) -> dict[str, str]:
        """The facts that the reprs show."""
        left_out = self._report["rows_masked"] + self._report["rows_omitted"]
        return {
            "features": f"{self._report['features_used']:,} from {self._layout}",
            "rows": f"{self._report['rows_used']:,} used, {left_out:,} left out",
        }

    def _per_feature(self, values: Array, dims: tuple[str, ...] = (), *, units: bool = False) -> Data:
        """Label a copy of `values` (*dims, kept features), numbering the leading dimensions from 0."""
        return self._layout.label_features(self._standardiser.spread(values.copy()), dims, units=units)

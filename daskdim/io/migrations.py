"""Brings the state of a model that an earlier release saved up to today's format, one format at a time."""

from collections.abc import Mapping
from typing import Any

from daskdim.core.rows import State


def _from_format_1(state: State, attrs: Mapping[Any, Any]) -> State:
    state["identity"] = attrs["checksum"]  # which is what followers' outputs recorded
    state["standardiser"] = state.pop("frame") | {
        "imputer": None,
        "fewest_known": 1,
        "offsets": None,
        "wild_beyond": None,
    }
    if "partition" in state:
        state["clusters"] = state.pop("partition")["clusters"]
    return state


MIGRATIONS = {1: _from_format_1}


def migrated(state: State, attrs: Mapping[Any, Any], newest: int) -> State:
    """`attrs` are those of the file that held the state."""
    for version in range(int(attrs["format_version"]), newest):
        state = MIGRATIONS[version](state, attrs)
    return state

"""A function that stays on every worker of a cluster. Importing this loads `distributed`."""

from collections.abc import Callable
from typing import Any

from distributed import WorkerPlugin, get_worker

from daskdim.blocks.execution import on_one_core


class FunctionPlugin(WorkerPlugin):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function


def call_plugin(name: str, item: Any) -> Any:
    plugin: Any = get_worker().plugins[name]
    return on_one_core(plugin.function, item)

"""What the saver takes from a run of a graph: its owner, and what it has seen of its thread."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig

from .. import OMITTED, HistoryGoneError, OwnerMismatchError
from ._log import ThreadIndex

_GUARD_KEY = "__pregel_agemem_guard"


def get_configurable(config: RunnableConfig | None) -> dict[str, Any]:
    return (config or {}).get("configurable") or {}


def get_runtime(config: RunnableConfig | None) -> Any:
    """None outside a run."""
    return get_configurable(config).get("__pregel_runtime")


def find_owner(config: RunnableConfig | None, owner_key: str) -> Any:
    """The value of `owner_key` in `configurable` or in the run's context, or else OMITTED."""
    context = getattr(get_runtime(config), "context", None)
    values = (
        get_configurable(config).get(owner_key, OMITTED),
        context.get(owner_key, OMITTED)
        if isinstance(context, Mapping)
        else getattr(context, owner_key, OMITTED),
    )
    if any(value is None for value in values):
        raise TypeError(f"{owner_key} must be a string, not None")
    owners = {str(value) for value in values if value is not OMITTED}
    if len(owners) > 1:
        raise OwnerMismatchError(f"{owner_key} differs between configurable and context")
    return owners.pop() if owners else OMITTED


@dataclass(eq=False)
class RunGuard:
    """Keeps a run, which holds its state in memory, from storing that after an erasure."""

    # The object that a run shares with its subgraphs. Holding it keeps its id unique.
    control: object
    epoch: int = 0
    checkpoint_id: str | None = None

    def check_index(self, index: ThreadIndex) -> None:
        """`prune` also starts an epoch, but keeps the checkpoint that the run continues."""
        is_rewritten = self.epoch not in (0, index.cursor.epoch)
        if is_rewritten and index.find_checkpoint("", self.checkpoint_id) is None:
            raise HistoryGoneError("the thread was erased during this run")


_guards: "weakref.WeakValueDictionary[tuple[int, str], RunGuard]" = weakref.WeakValueDictionary()


def start_guard(config: RunnableConfig, thread_id: object) -> RunGuard | None:
    """A new guard, if the root graph of a run is loading its state. Its config holds the guard."""
    if (runtime := get_runtime(config)) is None or config["configurable"].get("checkpoint_ns"):
        return None
    guard = _guards[id(runtime.control), str(thread_id)] = RunGuard(runtime.control)
    config["configurable"][_GUARD_KEY] = guard
    return guard


def find_guard(config: RunnableConfig, thread_id: object) -> RunGuard | None:
    runtime = get_runtime(config)
    return runtime and _guards.get((id(runtime.control), str(thread_id)))

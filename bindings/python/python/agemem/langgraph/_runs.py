"""What the saver takes from a run of a graph: its owner, and what it has seen of its thread."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig

from .. import OMITTED, OwnerMismatchError
from ._private import RUN_STATE_KEY, RUNTIME_KEY
from ._values import Codec


def get_configurable(config: RunnableConfig | None) -> dict[str, Any]:
    return (config or {}).get("configurable") or {}


def get_runtime(config: RunnableConfig | None) -> Any:
    """None outside a run."""
    return get_configurable(config).get(RUNTIME_KEY)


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
class RunState:
    """What a run and its subgraphs share for one thread."""

    ids: list[str]
    # The object that identifies the run. Holding it keeps its id unique.
    control: object = None
    codec: Codec | None = None
    # The first that it has seen. It holds its state in memory, and must not store that after an
    # erasure.
    epoch: int = 0


_runs: "weakref.WeakValueDictionary[tuple[int, str], RunState]" = weakref.WeakValueDictionary()


def _list_run_ids(config: RunnableConfig) -> list[str]:
    sources = (config, config.get("metadata") or {}, get_configurable(config))
    return list({str(id) for source in sources if (id := source.get("run_id")) is not None})


def start_run(config: RunnableConfig, thread_id: object, codec: Codec, epoch: int) -> None:
    """Records what the root graph of a run has loaded. Its config holds that record."""
    if (runtime := get_runtime(config)) and not config["configurable"].get("checkpoint_ns"):
        run = RunState(_list_run_ids(config), runtime.control, codec, epoch)
        config["configurable"][RUN_STATE_KEY] = _runs[id(runtime.control), str(thread_id)] = run


def find_run(config: RunnableConfig, thread_id: object) -> RunState:
    """Outside a run, the state of this call alone."""
    runtime = get_runtime(config)
    return (runtime and _runs.get((id(runtime.control), str(thread_id)))) or RunState(
        _list_run_ids(config)
    )

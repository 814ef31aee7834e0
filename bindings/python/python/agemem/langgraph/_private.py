"""The private names of LangGraph that the saver depends on. No other file names one."""

from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.checkpoint.serde.types import _Transcript as Transcript
from langgraph.checkpoint.serde.types import _TranscriptEntry as TranscriptEntry
from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite

__all__ = ["DeltaSnapshot", "Transcript", "TranscriptEntry", "TranscriptRef", "TranscriptWrite"]

# Keys of `configurable`. LangGraph neither stores nor shows one that has their prefix.
RUNTIME_KEY = "__pregel_runtime"
DURABILITY_KEY = "__pregel_durability"
RUN_STATE_KEY = "__pregel_agemem_run"
# The key of a checkpoint's metadata whose value has the delta channels as its keys.
DELTA_COUNTERS_KEY = "counters_since_delta_snapshot"
# The task id of the writes of `Command` and of the graph's input, which have no task path.
NULL_TASK_ID = "00000000-0000-0000-0000-000000000000"

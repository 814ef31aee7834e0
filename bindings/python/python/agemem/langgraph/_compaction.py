"""Walking a checkpoint's ancestors, and rewriting a log without some of them."""

from collections.abc import Collection, Iterable, Iterator

from langgraph.checkpoint.serde.base import SerializerProtocol

from ._log import ChannelHistory, Key, RecordWriter, StoredCheckpoint, ThreadIndex
from ._values import ListNode, Node, SnapshotNode, TranscriptNode


def iterate_ancestors(
    index: ThreadIndex, checkpoint: StoredCheckpoint
) -> Iterator[StoredCheckpoint]:
    """The stored ancestors, nearest first. A cycle of parent ids ends the iteration."""
    visited_ids = {checkpoint.id}
    while checkpoint.parent_id not in visited_ids and (
        parent := index.find_checkpoint(checkpoint.namespace, checkpoint.parent_id)
    ):
        yield parent
        visited_ids.add(parent.id)
        checkpoint = parent


def collect_histories(
    index: ThreadIndex, target: StoredCheckpoint, channels: Iterable[str]
) -> tuple[dict[str, ChannelHistory], list[StoredCheckpoint]]:
    """The history of each channel before `target`, and the checkpoints that the walk visited."""
    seeds: dict[str, Node | None] = {}
    reversed_writes: dict[str, list[tuple[str, Node]]] = {channel: [] for channel in channels}
    remaining, visited = set(reversed_writes), [target]
    ancestors = iterate_ancestors(index, target)
    while True:
        if (inherited := visited[-1].inherited) is not None:
            for channel in remaining - visited[-1].values.keys():
                remaining.remove(channel)
                if channel in inherited:
                    seeds[channel] = inherited[channel].seed
                    reversed_writes[channel] += reversed(inherited[channel].writes)
        if not remaining or (ancestor := next(ancestors, None)) is None:
            break
        visited.append(ancestor)
        for write in reversed(index.list_writes(ancestor.namespace, ancestor.id)):
            if write.channel in remaining:
                reversed_writes[write.channel].append((write.task_id, write.value))
        for channel in remaining & ancestor.values.keys():
            remaining.remove(channel)
            seeds[channel] = ancestor.values[channel]
    histories = {
        channel: ChannelHistory(seeds.get(channel), writes[::-1])
        for channel, writes in reversed_writes.items()
    }
    return histories, visited


def _inherit_histories(
    index: ThreadIndex, serde: SerializerProtocol, checkpoint: StoredCheckpoint
) -> StoredCheckpoint:
    """`checkpoint` with all that its delta channels need from its ancestors.

    A cleared ephemeral channel also has a version and no value, but inherits nothing.
    """
    channels = [channel for channel in checkpoint.versions if channel not in checkpoint.values]
    histories, visited = collect_histories(index, checkpoint, channels)
    delta_channels: set[str] = set()
    for ancestor in visited:
        metadata = serde.loads_typed(ancestor.metadata)
        delta_channels.update(metadata.get("counters_since_delta_snapshot") or ())
        delta_channels.update(ancestor.inherited or ())
    inherited = {
        channel: history
        for channel, history in histories.items()
        if channel in delta_channels
        or isinstance(history.seed, SnapshotNode)
        or (history.seed is None and history.writes)
    }
    return checkpoint._replace(inherited=inherited)


def _find_transcript_heads(checkpoints: Iterable[StoredCheckpoint]) -> dict[Key, int]:
    """The highest head at which `checkpoints` read each transcript."""
    heads: dict[Key, int] = {}
    for checkpoint in checkpoints:
        seeds = [history.seed for history in (checkpoint.inherited or {}).values()]
        for node in (*checkpoint.values.values(), *seeds):
            if isinstance(node, TranscriptNode):
                key = (checkpoint.namespace, node.ref.transcript_id)
                heads[key] = max(heads.get(key, 0), node.ref.head)
    return heads


def _add_checkpoints(
    writer: RecordWriter, index: ThreadIndex, checkpoints: Iterable[StoredCheckpoint]
) -> None:
    """Adds `checkpoints` with their writes, and the writes whose checkpoint is still in flight."""
    for checkpoint in checkpoints:
        key = (checkpoint.namespace, checkpoint.id)
        writer.add_checkpoint(checkpoint)
        writer.add_writes(key, index.list_writes(*key))
    for namespace, checkpoint_id in index.write_records:
        if checkpoint_id > index.latest_ids.get(namespace, ""):
            key = (namespace, checkpoint_id)
            writer.add_writes(key, index.list_writes(*key))


def build_segment(index: ThreadIndex, serde: SerializerProtocol) -> list[bytes]:
    """The records that start a new segment: the latest checkpoint of each active namespace."""
    root_id = index.latest_ids.get("", "")
    checkpoints = [
        _inherit_histories(index, serde, checkpoint)
        for namespace, checkpoint_id in index.latest_ids.items()
        # The namespace of one subgraph call contains ":", and ends before the next root checkpoint.
        if (":" not in namespace or checkpoint_id > root_id)
        and (namespace, checkpoint_id) in index.checkpoint_records
        and (checkpoint := index.find_checkpoint(namespace, checkpoint_id))
    ]
    writer = RecordWriter(ThreadIndex(index.cursor), index.latest_ids)
    for key in _find_transcript_heads(checkpoints):
        if transcript := index.find_transcript(*key):
            writer.add_transcript(key, transcript)
    _add_checkpoints(writer, index, checkpoints)
    return writer.records


def build_log(
    index: ThreadIndex, serde: SerializerProtocol, kept_keys: Collection[Key]
) -> list[bytes]:
    """The records of a log that holds only these checkpoints of a complete `index`."""
    checkpoints = []
    for key, checkpoint in index.list_checkpoints().items():
        if key not in kept_keys:
            continue
        if checkpoint.parent_id and (checkpoint.namespace, checkpoint.parent_id) not in kept_keys:
            ancestor_ids = (a.id for a in iterate_ancestors(index, checkpoint))
            parent_id = next((id for id in ancestor_ids if (key[0], id) in kept_keys), None)
            checkpoint = _inherit_histories(index, serde, checkpoint)._replace(parent_id=parent_id)
        checkpoints.append(checkpoint)
    writer = RecordWriter(ThreadIndex(index.cursor))
    for key, head in _find_transcript_heads(checkpoints).items():
        if transcript := index.find_transcript(*key):
            items = ListNode(transcript.items, 2 * head, ()) if head else None
            writer.add_transcript(key, transcript._replace(items=items))
    _add_checkpoints(writer, index, checkpoints)
    return writer.records

# Generated from ../_async/checkpoint_log.py by scripts/generate.
"""The log of a LangGraph thread."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._base import BaseClient, BaseSession
from .._native import Blob
from .._results import ChangeOutcome, ChannelHistory, LogPosition, StoredCheckpoint, Transcript
from .._run_sync import run_call


class CheckpointLog:
    """The checkpoints in a session, as nodes of opaque blobs. A saver is built on it.

    `docs/checkpoint-log.md` describes the nodes, and the fields of each change.
    """

    def __init__(self, session: BaseSession) -> None:
        self.session = session
        self._handle = session._handle

    @staticmethod
    def list_checkpoints(
        client: BaseClient, **filter: object
    ) -> Iterator[tuple[str, StoredCheckpoint]]:
        """Yields checkpoints with their session ids, newest first."""
        listing = run_call(client._handle, "list_checkpoints", **filter)
        while page := run_call(listing, "read_page"):
            while page:
                yield page.pop(0)

    def get_checkpoint(
        self, namespace: str, id: str | None
    ) -> tuple[StoredCheckpoint | None, LogPosition]:
        """The checkpoint with this id, or else the latest of the namespace."""
        return run_call(self._handle, "get_checkpoint", namespace=namespace, id=id)

    def get_transcript(self, namespace: str, id: str, head: int) -> Transcript:
        """The first `head` entries of a transcript."""
        return run_call(self._handle, "get_transcript", namespace=namespace, id=id, head=head)

    def get_channel_histories(
        self, namespace: str, id: str | None, channels: Sequence[str]
    ) -> list[ChannelHistory]:
        """The history of each channel before a checkpoint."""
        return run_call(
            self._handle, "get_channel_histories", namespace=namespace, id=id, channels=channels
        )

    def list_metadata(self) -> list[tuple[str, Blob]]:
        """The id and the metadata of every checkpoint."""
        return run_call(self._handle, "list_checkpoint_metadata")

    def put_checkpoint(self, **fields: object) -> ChangeOutcome:
        """Stores a checkpoint. It raises ConflictError if its transcript has other messages."""
        return run_call(self._handle, "put_checkpoint", **fields)

    def put_writes(self, **fields: object) -> ChangeOutcome:
        """Stores the writes of a task."""
        return run_call(self._handle, "put_writes", **fields)

    def import_checkpoints(self, checkpoints: Sequence[Mapping[str, Any]]) -> int:
        """Adds the checkpoints and writes that the log lacks, and returns how many checkpoints."""
        return run_call(self._handle, "import_checkpoints", checkpoints=checkpoints)

    def import_transcript(
        self, namespace: str, id: str, entries: Sequence[tuple[str, Blob]]
    ) -> None:
        """Stores a whole transcript, unless as much of it is stored."""
        run_call(self._handle, "import_transcript", namespace=namespace, id=id, entries=entries)

    def prune_checkpoints(self, delta_channels: Sequence[str]) -> None:
        """Keeps only the latest checkpoint of each namespace that a run can continue."""
        run_call(self._handle, "prune_checkpoints", delta_channels=delta_channels)

    def remove_runs(
        self, run_ids: Sequence[str], checkpoint_ids: Sequence[str], delta_channels: Sequence[str]
    ) -> None:
        """Removes the checkpoints and writes of these runs, and these checkpoints."""
        run_call(
            self._handle,
            "remove_runs",
            run_ids=run_ids,
            checkpoint_ids=checkpoint_ids,
            delta_channels=delta_channels,
        )

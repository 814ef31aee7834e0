// The log of a LangGraph thread. `docs/checkpoint-log.md` describes its nodes and changes.

import { listArguments, runCall } from "./calls.ts";
import { bridge, type Handle } from "./native.ts";
import type { Cursor } from "./results.ts";

/** One output of a serializer. */
export interface SerializedValue {
  serializedType: string;
  data: Uint8Array;
}

/** A value, split into the parts that checkpoints can share. A list is not empty. */
export type ValueNode =
  | SerializedValue
  | SerializedValue[]
  | ["dict", keys: ValueNode, values: ValueNode[]]
  | ["snapshot", ValueNode]
  | ["pointer", transcriptId: string, head: number];

type Messages = [messageId: string, value: SerializedValue][];

export interface PendingWrite {
  taskId: string;
  channel: string;
  value: ValueNode;
}

export interface NewWrite extends PendingWrite {
  taskPath: string;
  index: number;
  runIds?: string[];
}

export interface StoredCheckpoint<Write = PendingWrite> {
  namespace: string;
  id: string;
  parentId: string | null;
  body: SerializedValue;
  metadata: SerializedValue;
  versions: [channel: string, version: string | number][];
  values: [channel: string, value: ValueNode][];
  writes: Write[];
}

export type NewCheckpoint = StoredCheckpoint<NewWrite> & { runIds?: string[] };

export interface TranscriptWrite {
  channel: string;
  id: string;
  base: number;
  fork?: [transcriptId: string, seq: number];
  entries: Messages;
}

export interface LogPosition {
  cursor: Cursor;
  segmentSeq: number;
}

export interface ChangeOptions {
  isDeferred?: boolean;
  runEpoch?: number;
}

export interface PutOptions extends ChangeOptions {
  changedChannels?: string[];
  omittedChannels?: string[];
  transcripts?: TranscriptWrite[];
}

/** With `missingChannels`, nothing was stored. */
export interface ChangeOutcome {
  position: LogPosition;
  addedCount: number;
  missingChannels: string[];
}

export interface CheckpointFilter {
  sessionId?: string;
  prefix?: string;
  namespace?: string;
  id?: string;
  before?: string;
  limit?: number;
}

function encodeFields(fields: object): object {
  return { encodedFields: listArguments(fields) };
}

function encodeCheckpoint({ writes, metadata, ...fields }: NewCheckpoint): object {
  // `listArguments` would encode `metadata` as that of a memory.
  return {
    encodedFields: [
      ...listArguments(fields, { writes: writes.map(encodeFields) }),
      "metadata",
      metadata,
    ],
  };
}

/** @internal */
export async function* listCheckpoints(
  client: Handle,
  filter: CheckpointFilter,
): AsyncGenerator<[sessionId: string, checkpoint: StoredCheckpoint], void> {
  const listing = await runCall<Handle>(client, "list_checkpoints", filter);
  try {
    let page: [string, StoredCheckpoint][];
    while ((page = await runCall(listing, "read_page", {})).length > 0) {
      yield* page;
    }
  } finally {
    bridge.releaseHandle(listing);
  }
}

/** The checkpoints in a session, from `session.openCheckpointLog()`. A saver is built on it. */
export class CheckpointLog {
  readonly #handle: Handle;

  /** @internal */
  constructor(handle: Handle) {
    this.#handle = handle;
  }

  /** The checkpoint with this id, or else the latest of the namespace. */
  async getCheckpoint(
    namespace: string,
    id?: string,
  ): Promise<[StoredCheckpoint | null, LogPosition]> {
    return await runCall(this.#handle, "get_checkpoint", { namespace, id });
  }

  /** The first `head` entries of a transcript. */
  async getTranscript(
    namespace: string,
    id: string,
    head: number,
  ): Promise<{ entries: Messages; hasLaterEntries: boolean }> {
    return await runCall(this.#handle, "get_transcript", { namespace, id, head });
  }

  /** The history of each channel before a checkpoint. */
  async getChannelHistories(
    namespace: string,
    id: string | undefined,
    channels: string[],
  ): Promise<{ seed: ValueNode | null; writes: [taskId: string, value: ValueNode][] }[]> {
    return await runCall(this.#handle, "get_channel_histories", { namespace, id, channels });
  }

  /** The id and the metadata of every checkpoint. */
  async listMetadata(): Promise<[id: string, metadata: SerializedValue][]> {
    return await runCall(this.#handle, "list_checkpoint_metadata", {});
  }

  /** Stores a checkpoint. It throws ConflictError if its transcript has other messages. */
  async putCheckpoint(checkpoint: NewCheckpoint, options: PutOptions = {}): Promise<ChangeOutcome> {
    const transcripts = options.transcripts?.map(encodeFields);
    return await runCall(this.#handle, "put_checkpoint", {
      ...options,
      checkpoint: encodeCheckpoint(checkpoint),
      transcripts,
    });
  }

  /** Stores the writes of a task for the checkpoint `id`. */
  async putWrites(
    namespace: string,
    id: string,
    writes: NewWrite[],
    options: ChangeOptions = {},
  ): Promise<ChangeOutcome> {
    return await runCall(this.#handle, "put_writes", {
      ...options,
      namespace,
      id,
      writes: writes.map(encodeFields),
    });
  }

  /** Adds the checkpoints and writes that the log lacks, and returns how many checkpoints. */
  async importCheckpoints(checkpoints: NewCheckpoint[]): Promise<number> {
    return await runCall(this.#handle, "import_checkpoints", {
      checkpoints: checkpoints.map(encodeCheckpoint),
    });
  }

  /** Stores a whole transcript, unless as much of it is stored. */
  async importTranscript(namespace: string, id: string, entries: Messages): Promise<void> {
    await runCall(this.#handle, "import_transcript", { namespace, id, entries });
  }

  /** Keeps only the latest checkpoint of each namespace that a run can continue. */
  async pruneCheckpoints(deltaChannels: string[]): Promise<void> {
    await runCall(this.#handle, "prune_checkpoints", { deltaChannels });
  }

  /** Removes the checkpoints and writes of these runs, and these checkpoints. */
  async removeRuns(
    runIds: string[],
    checkpointIds: string[],
    deltaChannels: string[],
  ): Promise<void> {
    await runCall(this.#handle, "remove_runs", { runIds, checkpointIds, deltaChannels });
  }
}

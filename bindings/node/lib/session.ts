// A handle to one session.

import { isDeepStrictEqual } from "node:util";

import { copyOptions, encodeCursor, listArguments, runCall } from "./calls.ts";
import { CheckpointLog } from "./checkpoint-log.ts";
import { checkOptionNames, checkType, encodeBody, encodeEntries } from "./encoding.ts";
import type { NewEntry } from "./encoding.ts";
import { ConflictError } from "./errors.ts";
import { followEntries, type FollowerSets } from "./following.ts";
import { bridge, emitWarning, type Handle } from "./native.ts";
import type * as options from "./options.ts";
import { getPageSize } from "./paging.ts";
import { toRow, toStoredEntry } from "./records.ts";
import type { Cursor, Page, Row, Snapshot, StoredEntry, Tail, Window } from "./results.ts";
import { readAttachment, storeAttachment } from "./templates.ts";
import { checkRepeatable, encodeWrite, encodeWrites, enqueueOperation } from "./writes.ts";

/** What a session takes from its client. */
export interface ClientScope {
  readonly handle: Handle;
  readonly tenant: string | undefined;
  readonly owner: string | null;
  readonly afterAppend: options.AfterAppend | undefined;
  readonly followerSets: FollowerSets;
}

export function describeError(error: unknown): string {
  const description = error instanceof Error ? `${error.name}: ${error.message}` : error;
  return typeof description === "string" ? description.toWellFormed() : `a thrown ${typeof error}`;
}

/**
 * A handle to one session, from `client.session`. It holds no data, and creating one costs no I/O.
 * `Item` is the type of the decoded entries, which is not validated.
 */
export class Session<Item = unknown> {
  readonly id: string;
  readonly owner: string | null;
  readonly parent: string | null;
  readonly #client: ClientScope;
  readonly #handle: Handle;
  readonly #scopeOptions: { owner?: string };

  /** @internal */
  constructor(client: ClientScope, id: string, options: options.SessionOptions) {
    checkOptionNames(options, ["owner", "parent"]);
    checkType("the session id", id, "string");
    this.#handle = bridge.deriveHandle(client.handle, listArguments({ id }, options));
    this.#client = client;
    this.#scopeOptions = "owner" in options ? { owner: options.owner } : {};
    this.id = id;
    this.owner = options.owner ?? client.owner;
    this.parent = options.parent ?? null;
  }

  /** Adds entries, all or none, and returns the cursor after them. */
  async append(
    entries: Iterable<NewEntry<Item>>,
    options: options.AppendOptions = {},
  ): Promise<Cursor> {
    const encoded = encodeEntries(entries);
    const cursor = await runCall<Cursor>(this.#handle, "append", { entries: encoded }, options);
    const { afterAppend, tenant } = this.#client;
    if (afterAppend !== undefined && encoded.encodedEntries.length > 0) {
      try {
        await afterAppend({ ...cursor }, { tenant });
      } catch (error) {
        // A rejection would make the caller repeat a write that has committed.
        emitWarning(`afterAppend failed: ${describeError(error)}`);
      }
    }
    return cursor;
  }

  /** The current cursor. A session that does not exist is at seq 0. */
  async cursor(options: options.CallOptions = {}): Promise<Cursor> {
    return await runCall(this.#handle, "cursor", {}, options);
  }

  /** Exactly the last `limit` entries. */
  async tail(options: options.TailOptions = {}): Promise<Tail<Item>> {
    return await runCall(this.#handle, "tail", {}, options);
  }

  /** Valid model input within a budget: the pinned entries and the newest that fit. */
  async window(options: options.WindowOptions): Promise<Window<Item>> {
    return await runCall(this.#handle, "window", {}, options);
  }

  /** The last `limit` entries, or else a window, or else all, decoded. It copies no bytes. */
  async items(options: options.ItemsOptions = {}): Promise<Item[]> {
    return await runCall(this.#handle, "items", {}, options);
  }

  /** As `items`, with the cursor of the history that they end. */
  async itemsWithCursor(options: options.ItemsOptions = {}): Promise<[Cursor, Item[]]> {
    return await runCall(this.#handle, "items", { withCursor: true }, options);
  }

  /**
   * Entries with their ids, times and cursors. A page ends with the entry that reaches 8 MiB. Pass
   * its cursor as `at` to read further pages of the same history.
   */
  async page(options: options.PageOptions = {}): Promise<Page<Item>> {
    const page = await runCall<Page<Item>>(this.#handle, "page", {}, options);
    page.entries.forEach(toStoredEntry);
    return page;
  }

  /** Yields the entries after the seq `after`, of the history at `at` or at the first page. */
  async *iterateEntries(
    options: options.Paged<options.PageOptions> = {},
  ): AsyncGenerator<StoredEntry<Item>, void> {
    checkOptionNames(options, ["after", "at", "pageSize", "signal"]);
    let { after, at } = options;
    while (true) {
      const limit = getPageSize(options);
      const { cursor, entries } = await this.page({ after, at, limit, signal: options.signal });
      [after, at] = [entries.at(-1)?.seq, cursor];
      yield* entries;
      if (after === undefined || after === cursor.seq) {
        return;
      }
    }
  }

  /**
   * Yields each entry after the cursor `after` once and in order, as it is appended. Without
   * `after`, it starts at the cursor when the iteration does. It throws HistoryGoneError if the
   * history is rewritten or erased. While it waits, it keeps the process alive, until
   * `return()`, an abort of `signal`, or the client's `close()` ends it.
   */
  follow(
    options: options.CallOptions & { after?: options.CursorLike | undefined } = {},
  ): AsyncGenerator<StoredEntry<Item>, void> {
    return followEntries(this.#handle, options, this.#client.followerSets);
  }

  /** Removes the newest entry, and returns its bytes for `decodeEntry`. */
  async pop(options: options.ConditionalWriteOptions = {}): Promise<Buffer | null> {
    return await runCall(this.#handle, "pop", {}, options);
  }

  /** Removes every entry. The session row stays. */
  async clear(options: options.CallOptions = {}): Promise<void> {
    await runCall(this.#handle, "clear", {}, options);
  }

  /**
   * Removes the entries after the cursor `at`, or the entry `fromId` and those after it. In the same
   * transaction it appends `entries`.
   */
  async truncate(
    at: options.CursorLike | { fromId: string },
    options: options.AppendOptions & { entries?: Iterable<NewEntry<Item>> | undefined } = {},
  ): Promise<Cursor> {
    const { entries = [], ...otherOptions } = copyOptions(options);
    const { fromId } = (at ?? {}) as { fromId?: string };
    if (at instanceof Object && "fromId" in at) {
      checkOptionNames(at, ["fromId"]);
      checkType("fromId", fromId, "string");
    }
    const required = {
      ...(fromId === undefined ? { at: at ?? "" } : { fromId }),
      entries: encodeEntries(entries),
      requiresNewIds: true,
    };
    return await runCall(this.#handle, "write", required, otherOptions);
  }

  /**
   * Puts entries in place of the history up to the cursor `upto`. Later entries stay. With the
   * `limit` or the budget of a read at `upto`, it replaces only what that read covered.
   */
  async replace(
    upto: options.CursorLike,
    entries: Iterable<NewEntry<Item>>,
    options: Omit<options.ItemsOptions, "level"> = {},
  ): Promise<Cursor> {
    return await runCall(
      this.#handle,
      "replace",
      { upto, entries: encodeEntries(entries) },
      options,
    );
  }

  /** The entry with this id. */
  async getEntry(id: string, options: options.CallOptions = {}): Promise<StoredEntry<Item> | null> {
    const entry = await runCall<StoredEntry<Item> | null>(
      this.#handle,
      "get_entry",
      { id },
      options,
    );
    return entry && toStoredEntry(entry);
  }

  /** Gives an entry another body and token count, or throws NotFoundError. The rest stays. */
  async updateEntry(
    id: string,
    body: NewEntry<Item>,
    options: options.ConditionalWriteOptions = {},
  ): Promise<Cursor> {
    return await runCall(this.#handle, "write", encodeWrite({ updates: [[id, body]] }), options);
  }

  /** Removes those of these entries that exist. The others keep their ids and times. */
  async removeEntries(
    ids: Iterable<string>,
    options: options.ConditionalWriteOptions = {},
  ): Promise<Cursor> {
    return await runCall(this.#handle, "write", { removed: ids ?? "" }, options);
  }

  /** Applies all parts of `write` in one transaction. */
  async write(
    write: options.SessionWrite<Item>,
    options: options.CallOptions = {},
  ): Promise<Cursor> {
    return await runCall(this.#handle, "write", encodeWrite(write), options);
  }

  /** The last `limit` entries, or all, and the row, as they were at one instant. */
  async snapshot(options: Omit<options.TailOptions, "level"> = {}): Promise<Snapshot<Item>> {
    const snapshot = await runCall<Snapshot<Item>>(this.#handle, "snapshot", {}, options);
    toRow(snapshot.row);
    return snapshot;
  }

  /**
   * Applies the write that `buildWrite` derives from a snapshot, and returns that snapshot. If another
   * writer changes the entries or the row first, it starts again.
   */
  async modify(
    buildWrite: (
      snapshot: Snapshot<Item>,
    ) => Promise<options.Modification<Item> | undefined> | options.Modification<Item> | undefined,
    options: options.ModifyOptions = {},
  ): Promise<Snapshot<Item>> {
    const client = bridge.deriveHandle(this.#client.handle, listArguments(this.#scopeOptions));
    const { readAllAfter = [], ...readOptions } = copyOptions(options);
    const applyWrite = async (): Promise<Snapshot<Item>> => {
      while (true) {
        const snapshot = await this.snapshot(readOptions);
        const conditions = {
          expected: snapshot.cursor,
          expectedRowVersion: snapshot.row?.version ?? 0,
        };
        try {
          const modification = (await buildWrite(snapshot)) ?? undefined;
          if (modification !== undefined) {
            const { otherWrites = [], ...write } = modification;
            checkRepeatable(write);
            const writes = encodeWrites([
              [this.id, { ...write, ...conditions, parent: this.parent ?? undefined }],
              ...otherWrites,
            ]);
            await runCall(client, "write_sessions", { writes }, { signal: options.signal });
          }
          return snapshot;
        } catch (error) {
          if (
            readOptions.limit !== undefined &&
            readAllAfter.some((type) => error instanceof type)
          ) {
            readOptions.limit = undefined;
          } else if (
            !(error instanceof ConflictError) ||
            isDeepStrictEqual(await this.#readVersions(), conditions)
          ) {
            throw error;
          }
        }
      }
    };
    return await enqueueOperation(`${this.#client.tenant}\0${this.id}`, applyWrite, options.signal);
  }

  async #readVersions(): Promise<object> {
    const { cursor, row } = await this.snapshot({ limit: 0 });
    return { expected: cursor, expectedRowVersion: row?.version ?? 0 };
  }

  /** This session as the log of a LangGraph thread. It does no I/O. */
  openCheckpointLog(): CheckpointLog {
    return new CheckpointLog(this.#handle);
  }

  /**
   * Creates a session with this one's owner, row, and history at the cursor `at` or now. It throws
   * ConflictError if `newId` exists.
   */
  async fork(
    newId: string,
    options: options.CallOptions & { at?: options.CursorLike | undefined } = {},
  ): Promise<Session<Item>> {
    await runCall(this.#handle, "fork", { newId }, options);
    return new Session(this.#client, newId, this.#scopeOptions);
  }

  /**
   * Assigns or transfers the session and its children, and returns a handle for `owner`. It is
   * refused for a child, and in an owner's scope.
   */
  async setOwner(owner: string, options: options.CallOptions = {}): Promise<Session<Item>> {
    await runCall(this.#handle, "set_owner", { owner }, options);
    return new Session(this.#client, this.id, { owner, parent: this.parent });
  }

  /** Removes the session and its children from every tier, and returns whether it existed. */
  async erase(options: options.EraseOptions = {}): Promise<boolean> {
    return await runCall(this.#handle, "erase", {}, options);
  }

  /** Adds what the session lacks of a JSON Lines file or JSON array, and returns the count. */
  async importFile(path: string | URL, options: options.CallOptions = {}): Promise<number> {
    return await runCall(this.#handle, "import_file", { path }, options);
  }

  /** The cached projection, if it was built from the history at `level`. */
  async projection(type: string, options: options.ReadOptions = {}): Promise<Buffer | null> {
    return await runCall(this.#handle, "projection", { type }, options);
  }

  /** Caches what was derived from the history at `cursor`. Returns whether it is served. */
  async setProjection(
    type: string,
    cursor: options.CursorLike,
    payload: string | Uint8Array,
    options: options.CallOptions = {},
  ): Promise<boolean> {
    return await runCall(this.#handle, "set_projection", { type, cursor, payload }, options);
  }

  /**
   * The value of `setAttachment`, or undefined if the local cache no longer holds it. Only the
   * scope of the owner that set it receives it. It does no I/O: validate the value against
   * `cursor()` before using it.
   */
  getAttachment(): unknown {
    const id = bridge.getAttachmentId(this.#handle);
    return id === null ? undefined : readAttachment(id);
  }

  /**
   * Keeps one object that was derived from the history at `cursor` in the local cache, and returns
   * whether it did. That requires an earlier read of the session's entries, and a `sizeBytes` of at
   * most three quarters of `localCacheBytes`. The object survives appends, and is dropped with the
   * cached entries: on a rewrite, an erasure, an eviction or the TTL.
   */
  setAttachment(cursor: options.CursorLike, value: unknown, sizeBytes: number): boolean {
    const cursorJson = encodeCursor(cursor);
    checkType("cursor", cursorJson, "string");
    checkType("sizeBytes", sizeBytes, "number");
    if (!Number.isSafeInteger(sizeBytes) || sizeBytes < 0) {
      throw new RangeError(`sizeBytes=${sizeBytes} must be a non-negative integer`);
    }
    const id = bridge.createAttachmentId(this.#handle, cursorJson as string, sizeBytes);
    if (id !== null) {
      storeAttachment(id, value);
    }
    return id !== null;
  }

  /** The session's own JSON document. */
  async row(options: options.FreshnessOptions = {}): Promise<Row | null> {
    return toRow(await runCall(this.#handle, "row", {}, options));
  }

  /** Stores the session row, and returns its version. An `expectedVersion` of 0 is no row. */
  async setRow(
    json: unknown,
    options: options.CallOptions & { expectedVersion?: number | undefined } = {},
  ): Promise<number> {
    return await runCall(this.#handle, "set_row", { json: encodeBody(json) }, options);
  }
}

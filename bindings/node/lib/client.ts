// The client.

import {
  collectElements,
  copyOptions,
  convertReport,
  encodePath,
  listArguments,
  runCall,
} from "./calls.ts";
import { type CheckpointFilter, listCheckpoints } from "./checkpoint-log.ts";
import { checkOptionNames, checkType, encodeJson } from "./encoding.ts";
import { runLoader } from "./loader.ts";
import { bridge, type Handle } from "./native.ts";
import type * as options from "./options.ts";
import { iteratePages } from "./paging.ts";
import { toRow } from "./records.ts";
import type * as results from "./results.ts";
import { type ClientScope, Session } from "./session.ts";
import { encodeWrites } from "./writes.ts";

const MEMORY_ITERATOR_OPTION_NAMES = [
  "owner",
  "kind",
  "type",
  "metadata",
  "prefix",
  "after",
  "pageSize",
  "signal",
];
const CLIENT_OPTION_NAMES = [
  "databaseUrl",
  "redisUrl",
  "redisReplicaUrl",
  "config",
  "session",
  "keyPrefix",
  "ttlSeconds",
  "poolSize",
  "prefetch",
  "localCacheBytes",
  "statementTimeout",
  "redisTimeout",
  "afterAppend",
];

/** Passes an existing scope to the constructor. */
class DerivedOptions {
  readonly scope: ClientScope;

  constructor(scope: ClientScope) {
    this.scope = scope;
  }
}

function createScope(options: options.ClientOptions, isShared: boolean): ClientScope {
  checkOptionNames(options, CLIENT_OPTION_NAMES);
  const { afterAppend, config, session, ...settings } = options;
  if (afterAppend !== undefined) {
    checkType("afterAppend", afterAppend, "function");
  }
  const json = encodeJson({ ...settings, session, config: config && encodePath(config) });
  return {
    handle: bridge.createClient(json, isShared),
    tenant: undefined,
    owner: null,
    afterAppend,
    followerSets: [new Set()],
  };
}

/** Postgres first, with a local cache and Redis that may fail at any moment. */
export class Client implements AsyncDisposable {
  readonly #scope: ClientScope;
  readonly #handle: Handle;
  readonly #ownsConnections: boolean;

  /** It connects on first use, which is also when a missing URL, variable or file is an error. */
  constructor(options: options.ClientOptions = {}) {
    this.#ownsConnections = !(options instanceof DerivedOptions);
    this.#scope = options instanceof DerivedOptions ? options.scope : createScope(options, false);
    this.#handle = this.#scope.handle;
  }

  static #fromScope(scope: ClientScope): Client {
    return new Client(new DerivedOptions(scope) as options.ClientOptions);
  }

  /** A client that shares its connections and local cache with all that have equal options. */
  static fromUrl(options: options.SharedClientOptions = {}): Client {
    const { tenant, ...clientOptions } = copyOptions(options);
    const client = Client.#fromScope(createScope(clientOptions, true));
    return "tenant" in options ? client.tenant(tenant as string) : client;
  }

  /** The same connections, with every key and row scoped to a tenant. Call it before `withOwner`. */
  tenant(name: string): Client {
    return this.#narrowScope({ tenant: name });
  }

  /**
   * The same connections, for one owner. Every call sees and changes only that owner's data, and
   * throws OwnerMismatchError for an id that has another owner or none. Nothing widens the scope
   * again. The option `owner` of a call or an adapter means the same.
   */
  withOwner(owner: string): Client {
    return this.#narrowScope({ owner });
  }

  /**
   * The same connections, for the sessions and memories of an adapter. A write to an id of another
   * kind is refused. Listings, searches, consolidation and archiving cover only this kind.
   */
  withKind(kind: string): Client {
    return this.#narrowScope({ kind });
  }

  /** The owner of this scope, or null for the whole tenant. */
  get owner(): string | null {
    return this.#scope.owner;
  }

  #narrowScope(names: { tenant?: string; owner?: string; kind?: string }): Client {
    const handle = bridge.deriveHandle(this.#handle, listArguments(names));
    const followerSets = [new Set<AsyncGenerator>(), ...this.#scope.followerSets] as const;
    return Client.#fromScope({ ...this.#scope, ...names, handle, followerSets });
  }

  /** A handle to a session, which its first write creates. */
  session<Item = unknown>(id: string, options: options.SessionOptions = {}): Session<Item> {
    return new Session(this.#scope, id, options);
  }

  /** Applies a write to each of up to 100 session ids in one transaction, and returns the cursors. */
  async writeSessions(
    writes: Iterable<readonly [string, options.SessionWrite]>,
    options: options.CallOptions = {},
  ): Promise<results.Cursor[]> {
    return await runCall(this.#handle, "write_sessions", { writes: encodeWrites(writes) }, options);
  }

  /** Yields the checkpoints of one session's log, or of many, newest first. */
  listCheckpoints(filter: CheckpointFilter): ReturnType<typeof listCheckpoints> {
    return listCheckpoints(this.#handle, filter);
  }

  /** Connects now rather than on first use, and creates the schema if there is none. */
  async ready(options: options.CallOptions = {}): Promise<void> {
    await runCall(this.#handle, "ready", {}, options);
  }

  /** Does what `agemem migrate` does, which may lock out the clients of earlier releases. */
  async migrateSchema(options: options.CallOptions = {}): Promise<void> {
    await runCall(this.#handle, "migrate_schema", {}, options);
  }

  /**
   * Ends the followers of this client and of those derived from it, and finishes pending cache
   * writes. A client from the constructor then closes its connections, and drops its local cache
   * and counters; a later call connects again. Any other leaves its shared connections open.
   */
  async close(): Promise<void> {
    await Promise.all(Array.from(this.#scope.followerSets[0], (follower) => follower.return(null)));
    if (bridge.isClientOpen(this.#handle)) {
      await runCall(this.#handle, "close", {});
      if (this.#ownsConnections) {
        bridge.releaseHandle(this.#handle);
      }
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.close();
  }

  /** Which tier served this client's reads, its deferred purges, and its prefetches. */
  stats(): results.Stats {
    return convertReport(bridge.runSyncCall(this.#handle, "stats", [])) as results.Stats;
  }

  /** Latencies, reads by tier, pool use and the purge backlog, as Prometheus text. */
  renderMetrics(): string {
    return bridge.runSyncCall(this.#handle, "render_metrics", []) as string;
  }

  /** The module's health report. */
  async health(options: options.CallOptions = {}): Promise<results.Health> {
    return convertReport(await runCall(this.#handle, "health", {}, options)) as results.Health;
  }

  /** One page of sessions with their rows. */
  async sessions(filter: options.SessionFilter = {}): Promise<results.SessionInfo[]> {
    const infos = await runCall<results.SessionInfo[]>(this.#handle, "sessions", {}, filter);
    infos.forEach((info) => toRow(info.row));
    return infos;
  }

  /** Yields every session that matches. */
  iterateSessions(
    filter: options.Paged<options.SessionFilter> = {},
  ): AsyncGenerator<results.SessionInfo, void> {
    return iteratePages(filter, this.sessions.bind(this), (info) => info.pageToken);
  }

  /** The tenants that have a session or a memory. */
  async listTenants(options: options.CallOptions = {}): Promise<string[]> {
    return await runCall(this.#handle, "list_tenants", {}, options);
  }

  /** Removes an owner's sessions, memories and `getOrLoad` values from every tier. */
  async eraseOwner(owner: string, options: options.CallOptions = {}): Promise<results.Erased> {
    return await runCall(this.#handle, "erase_owner", { owner }, options);
  }

  /** Removes a tenant's sessions, memories and `getOrLoad` values from every tier. */
  async eraseTenant(tenant: string, options: options.CallOptions = {}): Promise<results.Erased> {
    return await runCall(this.#handle, "erase_tenant", { tenant }, options);
  }

  /** Erases this scope's sessions that have not changed for so long, and returns how many. */
  async eraseIdleSessions(idleSeconds: number, options: options.CallOptions = {}): Promise<number> {
    return await runCall(this.#handle, "erase_idle_sessions", { idleSeconds }, options);
  }

  /** Writes an owner's sessions and memories to a file, with ids, times and rows. */
  async exportOwner(
    owner: string,
    path: string | URL,
    options: options.CallOptions = {},
  ): Promise<results.ArchiveCounts> {
    return await runCall(this.#handle, "export_owner", { owner, path }, options);
  }

  /** Restores a file of `exportOwner` into this tenant, and returns what it added. */
  async importArchive(
    path: string | URL,
    options: options.CallOptions = {},
  ): Promise<results.ArchiveCounts> {
    return await runCall(this.#handle, "import_archive", { path }, options);
  }

  /** Stores a memory, in place of any with this id. */
  async remember(content: string, options: options.RememberOptions = {}): Promise<results.Memory> {
    return await runCall(this.#handle, "remember", { content }, options);
  }

  /**
   * In one transaction, removes the memories `forget` and then stores `memories`. Each has at most
   * 10,000 elements.
   */
  async rememberMany(
    memories: Iterable<options.NewMemory>,
    options: options.RememberManyOptions = {},
  ): Promise<results.Memory[]> {
    const collected = collectElements(memories);
    if (!Array.isArray(collected)) {
      throw new TypeError("memories must be an array or another iterable of memories");
    }
    const required = {
      memories: collected.map((memory: object) => ({ encodedFields: listArguments(memory) })),
    };
    return await runCall(this.#handle, "remember_many", required, options);
  }

  /** One memory. It counts as an access. */
  async recall(id: string, options: options.RecallOptions = {}): Promise<results.Memory | null> {
    return await runCall(this.#handle, "recall", { id }, options);
  }

  /** Up to 10,000 memories, in the order of `ids`. */
  async recallMany(
    ids: Iterable<string>,
    options: options.RecallOptions = {},
  ): Promise<(results.Memory | null)[]> {
    return await runCall(this.#handle, "recall_many", { ids }, options);
  }

  /** As a strict `recallMany`, and restarts the `expiresIn` of each memory that has one. */
  async renewMemories(
    ids: Iterable<string>,
    options: options.ScopedOptions = {},
  ): Promise<(results.Memory | null)[]> {
    return await runCall(this.#handle, "renew_memories", { ids }, options);
  }

  /** Changes what is given. Its age and access count stay. */
  async update(id: string, changes: options.UpdateOptions): Promise<results.Memory> {
    return await runCall(this.#handle, "update", { id }, changes);
  }

  /** Assigns or transfers a memory. It is refused in an owner's scope. */
  async setMemoryOwner(
    id: string,
    owner: string,
    options: options.CallOptions = {},
  ): Promise<results.Memory> {
    return await runCall(this.#handle, "set_memory_owner", { id, owner }, options);
  }

  /** Removes a memory from both stores, and returns whether it existed. */
  async forget(id: string, options: options.ScopedOptions = {}): Promise<boolean> {
    return await runCall(this.#handle, "forget", { id }, options);
  }

  /** One page of memories. It counts no access. */
  async memories(filter: options.MemoryFilter = {}): Promise<results.Memory[]> {
    return await runCall(this.#handle, "memories", {}, filter);
  }

  /**
   * The memories that share a word with `query`, best first, and 10 by default. Operators and
   * punctuation in `query` are text. It counts no access.
   */
  async searchMemories(
    query: string,
    filter: Omit<options.MemoryFilter, "after" | "order"> = {},
  ): Promise<results.Memory[]> {
    return await runCall(this.#handle, "search_memories", { query }, filter);
  }

  /** Yields every memory that matches, by id. It counts no access. */
  iterateMemories(
    filter: options.Paged<Omit<options.MemoryFilter, "offset" | "order">> = {},
  ): AsyncGenerator<results.Memory, void> {
    checkOptionNames(filter, MEMORY_ITERATOR_OPTION_NAMES);
    return iteratePages(filter, this.memories.bind(this), (memory) => memory.id);
  }

  /**
   * The distinct starts of memory ids, in order from after the start `after`. Each is `prefix` and
   * what follows it up to and with the first `delimiter`.
   */
  async listMemoryPrefixes(
    delimiter: string,
    filter: Pick<options.MemoryFilter, "owner" | "prefix" | "after" | "limit" | "signal"> = {},
  ): Promise<string[]> {
    return await runCall(this.#handle, "list_memory_prefixes", { delimiter }, filter);
  }

  /**
   * Replaces several memories with one, atomically. It keeps their owner and `sensitive`, and by
   * default expires with the first of them. If only some expire, give `expiresIn`.
   */
  async consolidate(
    ids: Iterable<string>,
    content: string,
    options: options.ConsolidateOptions = {},
  ): Promise<results.Memory> {
    return await runCall(this.#handle, "consolidate", { ids, content }, options);
  }

  /** Moves memories whose retention is below `threshold`, 0.1 by default, to the archival type. */
  async archive(
    options: options.ScopedOptions & { threshold?: number | undefined } = {},
  ): Promise<number> {
    return await runCall(this.#handle, "archive", {}, options);
  }

  /** Caches the most valuable memories in `maxBytes`, 64 MiB by default. Returns how many. */
  async warm(
    options: options.CallOptions & { maxBytes?: number | undefined } = {},
  ): Promise<number> {
    return await runCall(this.#handle, "warm", {}, options);
  }

  /** The TTL in seconds of such a memory, by the module's settings or else the defaults. */
  async calculateTtl(attributes: options.CalculateTtlOptions = {}): Promise<number> {
    return await runCall(this.#handle, "calculate_ttl", {}, attributes);
  }

  /** Extends the TTL of a memory's cached copy as an access does. Null if it is not cached. */
  async extendTtl(
    id: string,
    options: options.ExtendTtlOptions = {},
  ): Promise<results.TtlExtension | null> {
    return await runCall(this.#handle, "extend_ttl", { id }, options);
  }

  /**
   * The cached data, or else the loader's. One caller in all processes loads. An abort ends this
   * caller's wait but not its loader, for which others may be waiting.
   */
  async getOrLoad(
    key: string,
    loader: options.Loader,
    options: options.LoadOptions,
  ): Promise<results.Loaded> {
    checkType("loader", loader, "function");
    type LoadStep = [results.Loaded, null] | [results.Loaded | null, Handle];
    const step = runCall<LoadStep>(this.#handle, "begin_load", { key }, options);
    const [cached, ticket] = await step;
    return ticket === null ? cached : await runLoader(ticket, loader, cached, options.signal);
  }

  /** Drops what `getOrLoad` cached, or with `soft` marks it stale. Returns whether Redis did. */
  async invalidate(
    key: string,
    options: options.ScopedOptions & { soft?: boolean | undefined } = {},
  ): Promise<boolean> {
    return await runCall(this.#handle, "invalidate", { key }, options);
  }
}

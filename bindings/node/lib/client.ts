// The client.

import { isMainThread } from "node:worker_threads";

import { collectElements, convertReport, encodePath, listOptions } from "./calls.ts";
import { runCall, runCallWithSignal } from "./calls.ts";
import { checkOptionNames, checkType, encodeJson } from "./encoding.ts";
import { runLoader } from "./loader.ts";
import { bridge, type Handle } from "./native.ts";
import type * as options from "./options.ts";
import { iteratePages } from "./paging.ts";
import { toRow } from "./results.ts";
import type * as results from "./results.ts";
import { type ClientScope, Session } from "./session.ts";

const DEFAULT_SEARCH_LIMIT = 10;
const MEMORY_FIELDS = [
  "owner",
  "type",
  "importance",
  "halfLifeDays",
  "sensitive",
  "metadata",
  "expiresIn",
];
const TTL_FIELDS = ["type", "importance", "accesses"];
const LOAD_FIELDS = ["ttl", "stale", "absentTtl", "jitter", "public", "loadTimeout"];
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
  // The native code cannot see a worker's copy of the environment.
  if (!isMainThread && config === undefined && session === undefined) {
    settings.databaseUrl ??= process.env["DATABASE_URL"];
    settings.redisUrl ??= process.env["REDIS_URL"];
  }
  const json = encodeJson({ ...settings, session, config: config && encodePath(config) });
  return { handle: bridge.createClient(json, isShared), tenant: undefined, afterAppend };
}

/** Postgres first, with a local cache and Redis that may fail at any moment. */
export class Client implements AsyncDisposable {
  readonly #scope: ClientScope;
  readonly #handle: Handle;
  readonly #ownsConnections: boolean;

  /** It validates the options, and connects on first use. */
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
    checkType("options", options, "object");
    const { tenant, ...clientOptions } = options;
    const client = Client.#fromScope(createScope(clientOptions, true));
    return "tenant" in options ? client.tenant(tenant as string) : client;
  }

  /** The same connections, with every key and row scoped to a tenant. */
  tenant(name: string): Client {
    checkType("tenant", name, "string");
    const handle = bridge.createTenant(this.#handle, name);
    return Client.#fromScope({ ...this.#scope, handle, tenant: name });
  }

  /** A handle to a session, which its first write creates. */
  session<Item = unknown>(id: string, options: options.SessionOptions = {}): Session<Item> {
    return new Session(this.#scope, id, options);
  }

  /** Connects now rather than on first use, and creates or migrates the schema. */
  async ready(options: options.CallOptions = {}): Promise<void> {
    await runCall(this.#handle, "ready", [], options);
  }

  /**
   * Finishes pending cache writes. A client from the constructor then closes its connections, and
   * drops its local cache and counters; a later call connects again. One from `tenant` or `fromUrl`
   * shares its connections, and leaves them open.
   */
  async close(): Promise<void> {
    if (bridge.isClientOpen(this.#handle)) {
      await runCall(this.#handle, "close", [], {});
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
    return convertReport(await runCall(this.#handle, "health", [], options)) as results.Health;
  }

  /** One page of sessions with their rows. */
  async sessions(filter: options.SessionFilter = {}): Promise<results.SessionInfo[]> {
    const names = ["owner", "after", "limit", "order", "parent", "prefix"];
    const infos = await runCall<results.SessionInfo[]>(this.#handle, "sessions", [], filter, names);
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
    return await runCall(this.#handle, "list_tenants", [], options);
  }

  /** Removes an owner's sessions and memories from every tier. */
  async eraseOwner(owner: string, options: options.CallOptions = {}): Promise<results.Erased> {
    return await runCall(this.#handle, "erase_owner", [owner], options);
  }

  /** Removes a tenant's sessions, memories and `getOrLoad` values from every tier. */
  async eraseTenant(tenant: string, options: options.CallOptions = {}): Promise<results.Erased> {
    return await runCall(this.#handle, "erase_tenant", [tenant], options);
  }

  /** Erases this tenant's sessions that have not changed for so long, and returns how many. */
  async eraseIdleSessions(idleSeconds: number, options: options.CallOptions = {}): Promise<number> {
    return await runCall(this.#handle, "erase_idle_sessions", [idleSeconds], options);
  }

  /** Writes an owner's sessions and memories to a file, with ids, times and rows. */
  async exportOwner(
    owner: string,
    path: string | URL,
    options: options.CallOptions = {},
  ): Promise<results.ArchiveCounts> {
    return await runCall(this.#handle, "export_owner", [owner, encodePath(path)], options);
  }

  /** Restores a file of `exportOwner` into this tenant, and returns what it added. */
  async importArchive(
    path: string | URL,
    options: options.CallOptions = {},
  ): Promise<results.ArchiveCounts> {
    return await runCall(this.#handle, "import_archive", [encodePath(path)], options);
  }

  /** Stores a memory, in place of any with this id that has the same owner or none. */
  async remember(content: string, options: options.RememberOptions = {}): Promise<results.Memory> {
    const [id, ageDays, ...fields] = listOptions(options, ["id", "ageDays", ...MEMORY_FIELDS]);
    const values = [id, ageDays, content, ...fields];
    return await runCallWithSignal(this.#handle, "remember", values, options.signal);
  }

  /**
   * In one transaction, removes the memories `forget` and then stores `memories`. Each has at most
   * 10,000 elements.
   */
  async rememberMany(
    memories: Iterable<options.NewMemory>,
    options: options.RememberManyOptions = {},
  ): Promise<results.Memory[]> {
    const [forget, owner] = listOptions(options, ["forget", "owner"]);
    const collected = collectElements(memories);
    if (!Array.isArray(collected)) {
      throw new TypeError("memories must be an array or another iterable of memories");
    }
    const names = ["id", "ageDays", "content", ...MEMORY_FIELDS];
    const flatFields = collected.flatMap((memory: object) => listOptions(memory, names));
    const values = [flatFields, collectElements(forget), owner];
    return await runCallWithSignal(this.#handle, "remember_many", values, options.signal);
  }

  /** One memory. It counts as an access. */
  async recall(id: string, options: options.FreshnessOptions = {}): Promise<results.Memory | null> {
    return await runCall(this.#handle, "recall", [id], options, ["level"]);
  }

  /** Up to 10,000 memories, in the order of `ids`. */
  async recallMany(
    ids: Iterable<string>,
    options: options.FreshnessOptions = {},
  ): Promise<(results.Memory | null)[]> {
    return await runCall(this.#handle, "recall_many", [collectElements(ids)], options, ["level"]);
  }

  /** As a strict `recallMany`, and restarts the `expiresIn` of each memory that has one. */
  async renewMemories(
    ids: Iterable<string>,
    options: options.CallOptions = {},
  ): Promise<(results.Memory | null)[]> {
    return await runCall(this.#handle, "renew_memories", [collectElements(ids)], options);
  }

  /** Changes what is given; `owner` transfers the memory. Its age and access count stay. */
  async update(id: string, changes: options.UpdateOptions): Promise<results.Memory> {
    const names = ["expectedVersion", "content", ...MEMORY_FIELDS];
    return await runCall(this.#handle, "update", [id], changes, names);
  }

  /** Removes a memory from both stores, and returns whether it existed. */
  async forget(id: string, options: options.CallOptions = {}): Promise<boolean> {
    return await runCall(this.#handle, "forget", [id], options);
  }

  /** One page of memories. It counts no access. */
  async memories(filter: options.MemoryFilter = {}): Promise<results.Memory[]> {
    const names = ["owner", "type", "metadata", "prefix", "after", "limit", "offset", "order"];
    return await runCall(this.#handle, "memories", [], filter, names);
  }

  /**
   * The memories that share a word with `query`, best first, and 10 by default. Operators and
   * punctuation in `query` are text. It counts no access.
   */
  async searchMemories(
    query: string,
    filter: Omit<options.MemoryFilter, "after" | "order"> = {},
  ): Promise<results.Memory[]> {
    const names = ["limit", "offset", "owner", "type", "metadata", "prefix"];
    const [limit = DEFAULT_SEARCH_LIMIT, offset, ...filters] = listOptions(filter, names);
    const values = [query, ...filters, null, limit, offset];
    return await runCallWithSignal(this.#handle, "search_memories", values, filter.signal);
  }

  /** Yields every memory that matches, by id. It counts no access. */
  iterateMemories(
    filter: options.Paged<Omit<options.MemoryFilter, "offset" | "order">> = {},
  ): AsyncGenerator<results.Memory, void> {
    checkOptionNames(filter, [
      "owner",
      "type",
      "metadata",
      "prefix",
      "after",
      "pageSize",
      "signal",
    ]);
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
    const names = ["owner", "prefix", "after", "limit"];
    return await runCall(this.#handle, "list_memory_prefixes", [delimiter], filter, names);
  }

  /** Replaces several memories with one, atomically. It keeps their owner and `sensitive`. */
  async consolidate(
    ids: Iterable<string>,
    content: string,
    options: options.ConsolidateOptions = {},
  ): Promise<results.Memory> {
    const [id, ...fields] = listOptions(options, ["id", ...MEMORY_FIELDS]);
    const values = [collectElements(ids), id, null, content, ...fields];
    return await runCallWithSignal(this.#handle, "consolidate", values, options.signal);
  }

  /** Moves memories whose retention is below `threshold`, 0.1 by default, to the archival type. */
  async archive(
    options: options.CallOptions & { threshold?: number | undefined } = {},
  ): Promise<number> {
    const [threshold = 0.1] = listOptions(options, ["threshold"]);
    return await runCallWithSignal(this.#handle, "archive", [threshold], options.signal);
  }

  /** Caches the most valuable memories in `maxBytes`, 64 MiB by default. Returns how many. */
  async warm(
    options: options.CallOptions & { maxBytes?: number | undefined } = {},
  ): Promise<number> {
    const [maxBytes = 64 << 20] = listOptions(options, ["maxBytes"]);
    return await runCallWithSignal(this.#handle, "warm", [maxBytes], options.signal);
  }

  /** The TTL in seconds of such a memory, by the module's settings or else the defaults. */
  async calculateTtl(attributes: options.CalculateTtlOptions = {}): Promise<number> {
    const names = [...TTL_FIELDS, "ageDays", "halfLifeDays"];
    return await runCall(this.#handle, "calculate_ttl", [], attributes, names);
  }

  /** Extends the TTL of a memory's cached copy as an access does. Null if it is not cached. */
  async extendTtl(
    id: string,
    options: options.ExtendTtlOptions = {},
  ): Promise<results.TtlExtension | null> {
    return await runCall(this.#handle, "extend_ttl", [id], options, TTL_FIELDS);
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
    const step = runCall<LoadStep>(this.#handle, "begin_load", [key], options, LOAD_FIELDS);
    const [cached, ticket] = await step;
    return ticket === null ? cached : await runLoader(ticket, loader, cached, options.signal);
  }

  /** Drops what `getOrLoad` cached, or with `soft` marks it stale. Returns whether Redis did. */
  async invalidate(
    key: string,
    options: options.CallOptions & { soft?: boolean | undefined } = {},
  ): Promise<boolean> {
    return await runCall(this.#handle, "invalidate", [key], options, ["soft"]);
  }
}

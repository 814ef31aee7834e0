// The types of arguments. Durations are in seconds.

import type { NewEntry } from "./encoding.ts";
import type { Cursor, MemoryType } from "./results.ts";

/** Each option may be left out, or be undefined. */
type Optional<Fields> = { [Name in keyof Fields]?: Fields[Name] | undefined };

/** A cursor, its `backend`, `sessionId`, `seq` and `rawSha256` alone, or the JSON text of either. */
export type CursorLike = Cursor | Omit<Cursor, "epoch" | "chain"> | string;

/** `strict` reflects every acknowledged write. `cached` is what Redis holds. */
export type Freshness = "strict" | "cached";

/** As a level, a cursor reads exactly that state of the history. */
export type Level = Freshness | Exclude<CursorLike, string>;

/** The options of every call that does I/O. */
export interface CallOptions {
  /** An abort cancels the call, which rejects with the reason. A write may still be stored. */
  signal?: AbortSignal | undefined;
}

export interface OwnerOptions {
  /** As `client.withOwner`. It must be a string if it is present. */
  owner?: string;
}

export interface ScopedOptions extends CallOptions, OwnerOptions {
  /** As `client.withKind`. */
  kind?: string;
}

/** A `session.storage` block. `${NAME}` in a string is an environment variable. */
export type StorageConfig = Optional<{
  backend: string;
  databaseUrl: string;
  /** `"redis"` enables the cache if `backend` is `"postgres"`. The default is `"none"`. */
  cache: string;
  redisUrl: string;
  redis: Optional<{ keyPrefix: string; ttlSeconds: number; replicaUrl: string }>;
}>;

/** Called with the new cursor after an append has committed. */
export type AfterAppend = (cursor: Cursor, context: { tenant: string | undefined }) => unknown;

/** A setting comes from these options, then from `session` or `config`, then the environment. */
export type ClientOptions = Optional<{
  /** By default `DATABASE_URL`. */
  databaseUrl: string;
  /** By default `REDIS_URL`. Without one, Postgres and the local cache serve everything. */
  redisUrl: string;
  /** A nearby replica, which serves cache reads while it is reachable. */
  redisReplicaUrl: string;
  /** A JSON5 file with a `session.storage` block. */
  config: string | URL;
  /** The `session` block itself, in place of a file. */
  session: { storage?: StorageConfig | undefined };
  /** The prefix of every Redis key; `ctx` by default. */
  keyPrefix: string;
  /** How long an unused session stays cached; 300 by default. */
  ttlSeconds: number;
  /** The maximum number of pooled connections to Postgres; 16 by default. */
  poolSize: number;
  /** The maximum number of memories to prefetch when their owner's conversation resumes. */
  prefetch: number;
  /** The capacity of the in-process cache, with decoded items; 64 MiB by default, 0 for none. */
  localCacheBytes: number;
  /** How long a statement may go without a response; 5 by default. */
  statementTimeout: number;
  /** How long one call may wait for Redis; 0.25 by default. */
  redisTimeout: number;
  /** `append` awaits it. If it fails, the append succeeds and the process emits a warning. */
  afterAppend: AfterAppend;
}>;

export type SharedClientOptions = ClientOptions & {
  /** Scopes every key and row to a tenant. It must be a string if it is present. */
  tenant?: string;
};

export type SessionOptions = OwnerOptions &
  Optional<{
    /** The first write creates the session as a child, which is erased with this session. */
    parent: string | null;
  }>;

export interface ConditionalWriteOptions extends CallOptions {
  /** The call fails with ConflictError unless the session is at this cursor. */
  expected?: CursorLike | undefined;
}

export interface EraseOptions extends ConditionalWriteOptions {
  /** The call fails with ConflictError unless the row has this version, which is 0 for no row. */
  expectedRowVersion?: number | undefined;
}

/** An entry's id, or under `expected` its seq. */
export type EntryKey = string | number;

/** The changes of one session in one transaction. */
export type SessionWrite<Item = unknown> = Omit<AppendOptions, "signal"> &
  Optional<{
    /** Removes this entry and those after it. */
    fromId: EntryKey;
    /** Removes those of these entries that exist. */
    removed: Iterable<EntryKey>;
    /** Gives entries another body and token count. */
    updates: Iterable<readonly [EntryKey, NewEntry<Item>]>;
    /** Appended after those changes. */
    entries: Iterable<NewEntry<Item>>;
    /** Fails with IdReusedError in place of skipping a stored entry. */
    requiresNewIds: boolean;
    /** As in `client.session`, for `writeSessions`. */
    parent: string;
  }>;

export type ModifyOptions = Omit<TailOptions, "level"> & {
  /** After an error of one of these classes, it starts again without the `limit`. */
  readAllAfter?: (abstract new (...parameters: never[]) => Error)[];
};

/** What `modify` applies. `otherWrites` are for other sessions, in the same transaction. */
export type Modification<Item = unknown> = SessionWrite<Item> & {
  otherWrites?: Iterable<readonly [string, SessionWrite]>;
};

export interface AppendOptions extends EraseOptions {
  /** Stored as the session row in the same transaction, and encoded as an entry is. */
  row?: unknown;
}

export type ReadOptions = CallOptions & Optional<{ level: Level }>;

export type FreshnessOptions = CallOptions & Optional<{ level: Freshness }>;

export type RecallOptions = FreshnessOptions & OwnerOptions;

export type TailOptions = ReadOptions &
  Optional<{
    /** 50 by default; `Infinity` for the whole history. */
    limit: number;
  }>;

/** The budget of a context window. */
export type Budget = Optional<{ maxEntries: number; maxTokens: number }>;

export type WindowOptions = ReadOptions & Budget;

export type ItemsOptions = WindowOptions & Optional<{ limit: number }>;

export type PageOptions = CallOptions &
  Optional<{
    /** Only entries after this seq. */
    after: number;
    /** Only entries before this seq. The page then holds the newest of them. */
    before: number;
    /** Without `before`, the page holds the newest entries of the history. */
    fromEnd: boolean;
    /** 1,000 by default. */
    limit: number;
    /** The history to read; the current one by default. */
    at: CursorLike;
  }>;

export type SessionFilter = ScopedOptions &
  Optional<{
    /** Lists the children of this session. By default, only sessions without a parent are listed. */
    parent: string;
    /** The start of the ids. */
    prefix: string;
    /** By id, which is the default, or with the newest append first. */
    order: "id" | "recent";
    /** The `pageToken` of the previous page's last session. */
    after: string;
    /** 100 by default. */
    limit: number;
  }>;

/** The options of an iterator, which reads `pageSize` results at a time and has no limit. */
export type Paged<Options> = Omit<Options, "limit" | "before" | "fromEnd"> &
  Optional<{ pageSize: number }>;

/** What a memory has beside its content. */
export type MemoryFields = OwnerOptions &
  Optional<{
    /** `episodic` by default. */
    type: MemoryType;
    /** From 0 to 1; 0.5 by default. */
    importance: number;
    /** 7 by default. */
    halfLifeDays: number;
    /** Keeps it out of Redis. */
    sensitive: boolean;
    /** A JSON object to filter by. */
    metadata: Record<string, unknown> | null;
    /** After this time the memory is never returned. Null is no expiry. */
    expiresIn: number | null;
  }>;

export type ConsolidateOptions = CallOptions & MemoryFields & Optional<{ id: string }>;

export type RememberOptions = ConsolidateOptions & Optional<{ ageDays: number }>;

/** The arguments of one `remember`. */
export type NewMemory = Omit<RememberOptions, "signal"> & { content: string };

export type RememberManyOptions = ScopedOptions &
  Optional<{
    /** The ids of the memories to remove first. */
    forget: Iterable<string>;
  }>;

export type UpdateOptions = CallOptions &
  MemoryFields &
  Optional<{
    content: string;
    /** The call fails with ConflictError unless this is the stored version. */
    expectedVersion: number;
  }>;

export type MemoryFilter = ScopedOptions &
  Optional<{
    type: MemoryType;
    /** A memory's metadata must contain this, where a value may be a comparison: `{ $gte: 3 }`. */
    metadata: Record<string, unknown>;
    /** The start of the ids. */
    prefix: string;
    /** By id, which is the default, or with the most recently formed first. */
    order: "id" | "recent";
    /** How many results to skip. */
    offset: number;
    /** The last id of the previous page. */
    after: string;
    /** 100 by default. */
    limit: number;
  }>;

export type ExtendTtlOptions = ScopedOptions &
  Optional<{ type: MemoryType; importance: number; accesses: number }>;

export type CalculateTtlOptions = Omit<ExtendTtlOptions, "owner"> &
  Optional<{ ageDays: number; halfLifeDays: number }>;

/** What a loader returns. Null or undefined is "not found". */
export type LoaderResult = string | Uint8Array | null | undefined;

export type Loader = () => LoaderResult | PromiseLike<LoaderResult>;

export type LoadOptions = ScopedOptions & {
  /** How long the value is fresh. */
  ttl: number;
} & Optional<{
    /** How long past its TTL the value is served while it is refreshed; 0 by default. */
    stale: number;
    /** The TTL of "not found"; 30 by default. */
    absentTtl: number;
    /** The fraction by which the TTL varies in either direction; 0 by default. */
    jitter: number;
    /** Whether `cacheControl` permits shared HTTP caches. */
    public: boolean;
    /** After this time another caller takes the load over; 30 by default. */
    loadTimeout: number;
  }>;

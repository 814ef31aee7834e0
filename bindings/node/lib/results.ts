// The types of results. Durations are in seconds.

export type MemoryType = "working" | "episodic" | "semantic" | "procedural" | "archival";

/** One state of one history. It is plain data: `JSON.stringify` gives its text in other clients. */
export interface Cursor {
  readonly backend: "postgres";
  readonly sessionId: string;
  /** The number of entries in the history. */
  readonly seq: number;
  /** The id of the last entry. */
  readonly entryId?: string;
  /** The SHA-256 of the last entry. */
  readonly rawSha256: string;
  /** Rises with every change that is not an append. */
  readonly epoch: number;
  /** A hash of the whole history. */
  readonly chain: string;
}

/** The newest entries of a history, oldest first. */
export interface Tail<Item = unknown> {
  /** The history that they end. */
  cursor: Cursor;
  /** Their exact bytes. */
  entries: Buffer[];
  /** The decoded entries. */
  items: Item[];
}

/** A context window. Its `items` leave out the signed reasoning that the provider would reject. */
export interface Window<Item = unknown> extends Tail<Item> {
  tokens: number;
  /** Whether it exceeds the budget, because no smaller window is valid. */
  overBudget: boolean;
}

/** An entry with all that is stored about it. */
export interface StoredEntry<Item = unknown> {
  /** Its position in the history, from 1. */
  seq: number;
  id: string;
  /** The token count that its writer gave. */
  tokens: number | null;
  /** Its exact bytes. */
  body: Buffer;
  /** The decoded entry. */
  item: Item;
  /** Null for an entry that release 0.1 stored. */
  createdAt: Date | null;
  /** The cursor of the history that ends with it. */
  cursor: Cursor;
  pinned: boolean;
}

/** Consecutive entries of the history at `cursor`, oldest first. */
export interface Page<Item = unknown> {
  cursor: Cursor;
  entries: StoredEntry<Item>[];
}

/** A session's own JSON document. */
export interface Row {
  /** Increases with every write. */
  version: number;
  /** Its exact bytes. */
  json: Buffer;
  /** The decoded document. */
  value: unknown;
}

/** The newest entries of a session and its row, as they were at one instant. */
export interface Snapshot<Item = unknown> extends Tail<Item> {
  row: Row | null;
}

/** One session of a listing. */
export interface SessionInfo {
  id: string;
  owner: string | null;
  /** The length of its history. */
  entries: number;
  updatedAt: Date;
  /** Null for a session that release 0.1 stored. */
  createdAt: Date | null;
  appendedAt: Date;
  row: Row | null;
  parent: string | null;
  cursor: Cursor;
  /** The value of `after` that continues the listing behind it. */
  pageToken: string;
  /** Null for the default kind. */
  kind: string | null;
}

/** The numbers of sessions and memories that an erasure removed. */
export interface Erased {
  sessions: number;
  memories: number;
}

/** What an archive holds, or what a restore added. */
export interface ArchiveCounts extends Erased {
  entries: number;
}

/** A stored memory. */
export interface Memory {
  id: string;
  content: string;
  owner: string | null;
  type: MemoryType;
  importance: number;
  halfLifeDays: number;
  sensitive: boolean;
  version: number;
  formedAt: Date;
  /** Only listings and searches set it. */
  accesses: number | null;
  metadata: Record<string, unknown> | null;
  expiresAt: Date | null;
  /** Only writes set it, and only if Redis stored the memory. */
  cachedUntil: Date | null;
  /** Its text relevance to the query, above 0. Only searches set it. */
  score: number | null;
  /** When its id was first stored. */
  createdAt: Date;
}

/** A cached memory's new `ttl`, and the TTL `remaining` before the extension. */
export interface TtlExtension {
  ttl: number;
  remaining: number;
}

/** What `getOrLoad` found, with its HTTP headers. */
export interface Loaded {
  /** Null for "not found". */
  value: Buffer | null;
  origin: "fresh" | "stale" | "loader" | "awaited";
  age: number;
  cacheControl: string;
  etag: string | null;
}

/** Which tier served a client's reads, its deferred purges, its prefetches and its local cache. */
export interface Stats {
  tailsFromLocal: number;
  tailsFromCache: number;
  tailsFromDatabase: number;
  holesFilled: number;
  memoriesFromCache: number;
  memoriesFromDatabase: number;
  purgesDeferred: number;
  prefetched: number;
  prefetchedUsed: number;
  prefetchedUnused: number;
  localCacheSessions: number;
  localCacheBytes: number;
}

/** Counts of reads and removals in Redis. */
export interface EventCounts {
  hits: number;
  misses: number;
  hitRate: number;
  missRate: number;
  expired: number;
  evicted: number;
}

/** The keys of one class, and their events since Redis started. */
export interface KeyStats extends EventCounts {
  totalKeys: number;
  avgTtl: number;
  memoryBytes: number;
}

/** The fields of `AGEMEM.HEALTH`, summed over a cluster's primaries. */
export interface Health extends KeyStats {
  declined: number;
  declinedCredentials: number;
  markers: number;
  waiters: number;
  byType: Record<Exclude<MemoryType, "archival">, KeyStats>;
  ttlDistribution: Record<string, number>;
  last24h: EventCounts &
    Record<"seconds" | "openingKeys" | "openingAvgTtl" | "openingMemoryBytes", number>;
  previous24h: EventCounts;
  ctx: KeyStats & Record<"missNoKey" | "missCursor" | "missShort", number>;
  /** Present with a memory budget. */
  adaptive?: Record<"budgetBytes" | "usedBytes" | "stateBytes", number> & {
    ttl: Record<string, Record<string, number>>;
  };
}

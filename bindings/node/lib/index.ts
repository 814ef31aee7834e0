// Conversation history and memories for AI agents: Postgres first, Redis as a disposable cache.

import { addon } from "./native.ts";

export type * from "./checkpoint-log.ts";
export { Client } from "./client.ts";
export { decodeEntry, encodeJson, Entry, type EntryOptions, type NewEntry } from "./encoding.ts";
export * from "./errors.ts";
export type * from "./options.ts";
export type {
  ArchiveCounts,
  Cursor,
  Erased,
  EventCounts,
  Health,
  KeyStats,
  Loaded,
  Memory,
  MemoryType,
  Page,
  Row,
  SessionInfo,
  Snapshot,
  Stats,
  StoredEntry,
  Tail,
  TtlExtension,
  Window,
} from "./results.ts";
export { Session } from "./session.ts";
export * from "./ttl.ts";

/** The release of this package. */
export const version: string = addon.VERSION;

// The decoded members of native records, which are plain data once they have them.

import { decodeEntry } from "./encoding.ts";
import type { Row, StoredEntry } from "./results.ts";

/** Adds `item` to the native record. */
export function toStoredEntry<Item>(record: StoredEntry<Item>): StoredEntry<Item> {
  return Object.assign(record, { item: decodeEntry(record.body) });
}

/** Adds `value` to the native record. */
export function toRow(record: Row | null): Row | null {
  return record && Object.assign(record, { value: decodeEntry(record.json) });
}

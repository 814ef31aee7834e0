// Writes that combine several changes of a session.

import { addAbortListener } from "node:events";

import { listArguments } from "./calls.ts";
import { checkOptionNames, encodeEntries } from "./encoding.ts";
import type { SessionWrite } from "./options.ts";

/** The fields of a write as the arguments of a call. */
export function encodeWrite<Item>(write: SessionWrite<Item>): object {
  const { updates = [], removed, fromId, row } = write;
  const { expected, expectedRowVersion, requiresNewIds } = write;
  const entries = encodeEntries(write.entries ?? []);
  const fields = { entries, removed, fromId, row, expected, expectedRowVersion, requiresNewIds };
  checkOptionNames(write, [...Object.keys(fields), "updates", "parent"]);
  const pairs = [...updates];
  const bodies = encodeEntries(pairs.map(([, body]) => body));
  return { ...fields, updated: pairs.map(([key]) => key), updates: bodies };
}

/** The argument `writes` of `write_sessions`. */
export function encodeWrites(writes: Iterable<readonly [string, SessionWrite]>): object[] {
  return Array.from(writes, ([id, write]) => ({
    encodedFields: listArguments({ id, parent: write.parent }, encodeWrite(write)),
  }));
}

/** The last operation that this thread has queued for each tenant and session id. */
const queues = new Map<string, Promise<unknown>>();

/** Runs `operation` after those that were queued before it. An abort ends the wait. */
export async function enqueueOperation<Result>(
  key: string,
  operation: () => Promise<Result>,
  signal: AbortSignal | undefined,
): Promise<Result> {
  const queued = queues.get(key)?.then(operation, operation) ?? operation();
  const removeQueue = (): unknown => queues.get(key) === queued && queues.delete(key);
  queues.set(key, queued);
  void queued.then(removeQueue, removeQueue);
  const { promise, reject } = Promise.withResolvers<never>();
  using _listener = signal && addAbortListener(signal, () => reject(signal.reason));
  return await Promise.race([queued, promise]);
}

/** Rejects a write that `modify` could not repeat, or whose preconditions it would replace. */
export function checkRepeatable({
  expected,
  expectedRowVersion,
  entries,
  updates,
  removed,
}: SessionWrite): void {
  if (expected !== undefined || expectedRowVersion !== undefined) {
    throw new TypeError("modify sets expected and expectedRowVersion itself");
  } else if ([entries, updates, removed].some((iterable) => iterable instanceof Iterator)) {
    throw new TypeError("modify may repeat a write, so its members must not be iterators");
  }
}

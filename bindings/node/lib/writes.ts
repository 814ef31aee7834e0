// Writes that combine several changes of a session.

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

/** The last operation that this thread has queued for each session id. */
const queues = new Map<string, Promise<unknown>>();

/** Runs `operation` after those that were queued before it. */
export async function enqueueOperation<Result>(
  sessionId: string,
  operation: () => Promise<Result>,
): Promise<Result> {
  const queued = queues.get(sessionId)?.then(operation, operation) ?? operation();
  queues.set(sessionId, queued);
  try {
    return await queued;
  } finally {
    if (queues.get(sessionId) === queued) {
      queues.delete(sessionId);
    }
  }
}

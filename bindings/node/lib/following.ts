// Following a session, as an iterator that can be ended while it waits.

import { runCall } from "./calls.ts";
import { bridge, type Handle } from "./native.ts";
import type { CallOptions } from "./options.ts";
import { toStoredEntry } from "./records.ts";
import type { StoredEntry } from "./results.ts";

/** The running followers of a client, and then of each client that it was derived from. */
export type FollowerSets = readonly [Set<AsyncGenerator>, ...Set<AsyncGenerator>[]];

export function followEntries<Item>(
  session: Handle,
  options: CallOptions,
  followerSets: FollowerSets,
): AsyncGenerator<StoredEntry<Item>, void> {
  const controller = new AbortController();

  async function* receiveEntries(): AsyncGenerator<StoredEntry<Item>, void> {
    const signal = AbortSignal.any([controller.signal, options.signal ?? controller.signal]);
    let follower: Handle | undefined;
    followerSets.forEach((followers) => followers.add(generator));
    try {
      follower = await runCall<Handle>(session, "follow", options, { signal });
      while (true) {
        yield toStoredEntry(await runCall(follower, "receive_entry", {}, { signal }));
      }
    } catch (error) {
      if (!controller.signal.aborted || error !== controller.signal.reason) {
        throw error;
      }
    } finally {
      followerSets.forEach((followers) => followers.delete(generator));
      if (follower !== undefined) {
        bridge.releaseHandle(follower);
      }
    }
  }

  // A generator queues `return` and `throw` behind a pending `next`, so they abort it first.
  const generator = receiveEntries();
  for (const name of ["return", "throw"] as const) {
    const endGenerator = generator[name].bind(generator);
    generator[name] = (value: never) => {
      controller.abort();
      return endGenerator(value);
    };
  }
  return generator;
}

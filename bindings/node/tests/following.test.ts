import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { Readable } from "node:stream";
import { test } from "node:test";

import { Client } from "agemem";

import { createBackendCounter, createClient, runModule, TIMEOUTS, waitUntil } from "./support.ts";

const DONE = { done: true, value: undefined };

test("cancelling a stream of a waiting follower lets the process exit", async () => {
  const output = await runModule(`
    import { Client } from "agemem";
    const session = new Client(${JSON.stringify(TIMEOUTS)}).session("${randomUUID()}");
    const after = await session.cursor();
    await session.append([1]);
    const reader = ReadableStream.from(session.follow({ after })).getReader();
    console.log((await reader.read()).value.item);
    const pendingRead = reader.read();
    await session.cursor();
    await reader.cancel();
    console.log((await pendingRead).done);`);
  assert.equal(output, "1\ntrue\n");
});

test("return, disposal and a destroyed Readable end a waiting follower", async (t) => {
  const session = createClient(t).session("s");
  const [returned, disposed] = [session.follow(), session.follow()];
  const pendingEntries = [returned.next(), disposed.next()];
  const stream = Readable.from(session.follow()).resume();
  await session.cursor();
  await Promise.all([returned.return(), disposed[Symbol.asyncDispose]()]);
  assert.deepEqual(await Promise.all(pendingEntries), [DONE, DONE]);
  await assert.rejects(once(stream.destroy(new Error("disconnected")), "close"), /disconnected/);
});

test("close ends the followers of a client and of those derived from it", async (t) => {
  const [databaseUrl, countBackends] = await createBackendCounter(t);
  const client = new Client({ databaseUrl, ...TIMEOUTS });
  const tenant = randomUUID();
  const [closedView, openView] = [client.tenant(tenant), client.tenant(tenant)];
  const session = openView.session("s");
  const after = await session.cursor();
  const [waiting, suspended] = [session.follow({ after }), session.follow({ after })];
  const firstEntries = [waiting.next(), suspended.next()];
  const closedEntry = closedView.session("s").follow({ after }).next();
  await closedView.close();
  assert.deepEqual(await closedEntry, DONE);

  await session.append([1]);
  assert.ok((await Promise.all(firstEntries)).every(({ value }) => value?.item === 1));
  const pendingEntry = waiting.next();
  await client.close();
  assert.deepEqual([await pendingEntry, await suspended.next()], [DONE, DONE]);
  await waitUntil(async () => (await countBackends()) === 0);
});

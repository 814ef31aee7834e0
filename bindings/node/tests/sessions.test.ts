import assert from "node:assert/strict";
import { createHash, randomUUID } from "node:crypto";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";

import * as agemem from "agemem";
import { ConflictError, type Cursor, decodeEntry, Entry } from "agemem";

import { createClient, createDirectory, DATABASE_URL, REDIS_URL, TIMEOUTS } from "./support.ts";

test("append returns the cursor as plain data", async (t) => {
  const session = createClient(t).session("s");
  assert.equal((await session.cursor()).seq, 0);
  const cursor = await session.append([{ n: 1 }, new Entry({ n: 2 }, { id: "second" })]);
  assert.partialDeepStrictEqual(cursor, {
    backend: "postgres",
    sessionId: "s",
    seq: 2,
    entryId: "second",
    rawSha256: createHash("sha256").update('{"n":2}').digest("hex"),
  });
  await session.append([3], { expected: structuredClone(cursor) });
  assert.deepEqual(await session.items({ level: cursor }), [{ n: 1 }, { n: 2 }]);
  assert.deepEqual(await session.items({ limit: 1, level: "cached" }), [3]);
});

test("a failed write throws the class and code of its cause", async (t) => {
  const client = createClient(t);
  const session = client.session("s", { owner: "ada" });
  const first = await session.append([new Entry(1, { id: "one" })]);
  const current = await session.append([2]);
  await assert.rejects(session.append([3], { expected: JSON.stringify(first) }), (error) => {
    assert.ok(error instanceof ConflictError && error instanceof agemem.AgememError);
    assert.deepEqual([error.name, error.code], ["ConflictError", "AGEMEM_CONFLICT"]);
    assert.deepEqual(error.current, current);
    assert.match(error.stack ?? "", /sessions\.test\.ts|Session\.append/);
    return true;
  });
  await assert.rejects(session.append([new Entry(9, { id: "one" })]), agemem.IdReusedError);
  await assert.rejects(client.session("s", { owner: "bob" }).items(), {
    code: "AGEMEM_OWNER_MISMATCH",
  });
  await session.clear();
  await assert.rejects(session.tail({ level: current }), agemem.HistoryGoneError);
});

test("tail returns 50 entries by default, and all for Infinity", async (t) => {
  const session = createClient(t).session<number>("s");
  const numbers = Array.from({ length: 60 }, (_, index) => index);
  const cursor = await session.append(numbers.values());
  const entries = numbers.map((number) => Buffer.from(String(number)));
  assert.deepEqual(await session.tail({ limit: Infinity }), { cursor, entries, items: numbers });
  assert.deepEqual((await session.tail()).items, numbers.slice(10));
  assert.deepEqual(await session.tail({ limit: 0 }), { cursor, entries: [], items: [] });
});

test("window keeps pinned entries and uses given token counts", async (t) => {
  const session = createClient(t).session("s");
  const messages = ["a", "b", "c", "d"].map((content) => ({ role: "user", content }));
  await session.append(
    messages.map((message, index) => new Entry(message, { tokens: 10, pinned: index === 0 })),
  );
  const window = await session.window({ maxTokens: 25 });
  assert.deepEqual(window.items, [messages[0], messages[3]]);
  assert.deepEqual(window.entries.map(decodeEntry), window.items);
  assert.deepEqual([window.tokens, window.overBudget], [20, false]);
  assert.deepEqual(await session.items({ maxEntries: 2 }), window.items);
  await assert.rejects(session.window({}), /requires maxEntries or maxTokens/);
});

test("page and iterateEntries read one history", async (t) => {
  const session = createClient(t).session<number>("s");
  await session.append([1, 2, new Entry(3, { id: "three", tokens: 7, pinned: true }), 4, 5]);
  const [entry] = (await session.page({ before: 4, limit: 1 })).entries;
  assert.partialDeepStrictEqual(entry, { seq: 3, id: "three", tokens: 7, pinned: true });
  assert.ok(Math.abs(Date.now() - Number(entry?.createdAt)) < 600_000);
  assert.equal((await session.page({ fromEnd: true, limit: 1 })).entries[0]?.item, 5);
  const items = [];
  for await (const { item } of session.iterateEntries({ after: 1, pageSize: 2 })) {
    items.push(item);
    await session.append([99]);
  }
  assert.deepEqual(items, [2, 3, 4, 5]);
});

test("follow yields appended entries until an abort or a rewrite", async (t) => {
  const session = createClient(t).session("s");
  const [after, controller] = [await session.append([0]), new AbortController()];
  const aborted = session.follow({ after, signal: controller.signal });
  const rewritten = session.follow({ after });
  const nextEntry = aborted.next();
  await session.append([1]);
  assert.equal((await nextEntry).value?.item, 1);
  assert.equal((await rewritten.next()).value?.item, 1);
  const pendingEntry = aborted.next();
  controller.abort();
  await assert.rejects(pendingEntry, { name: "AbortError" });
  await session.clear();
  await assert.rejects(rewritten.next(), agemem.HistoryGoneError);
});

test("pop, truncate, replace and fork rewrite a history", async (t) => {
  const client = createClient(t);
  const session = client.session("s", { owner: "ada" });
  const at = await session.append([1, 2]);
  const expected = await session.append([3, 4]);
  assert.equal(String(await session.pop({ expected })), "4");
  await assert.rejects(session.truncate(at, { expected }), ConflictError);
  await session.truncate(at, { entries: [5] });
  const fork = await session.fork("copy", { at });
  await session.replace(at, ['"summary"']);
  assert.deepEqual(await session.items(), ["summary", 5]);
  assert.deepEqual([fork.id, fork.owner, await fork.items()], ["copy", "ada", [1, 2]]);
  const transferred = await client.session("copy").setOwner("bob");
  await assert.rejects(fork.erase(), agemem.OwnerMismatchError);
  assert.deepEqual([await transferred.erase(), await transferred.pop()], [true, null]);
});

test("rows and projections are stored with their versions and cursors", async (t) => {
  const session = createClient(t).session("s");
  assert.equal(await session.row(), null);
  const cursor = await session.append([1], { row: { title: "a" } });
  const row = await session.row();
  assert.deepEqual(row?.value, { title: "a" });
  const current = await session.setRow('{ "title": "b" }', { expectedVersion: row?.version });
  await assert.rejects(session.setRow({}, { expectedVersion: row?.version }), { current });
  assert.equal(String((await session.row({ level: "cached" }))?.json), '{ "title": "b" }');
  assert.ok(await session.setProjection("summary", cursor, "short"));
  assert.equal(String(await session.projection("summary")), "short");
  await session.append([2]);
  assert.equal(await session.projection("summary"), null);
});

test("sessions are listed by id, recency, owner, prefix and parent", async (t) => {
  const client = createClient(t);
  for (const id of ["b1", "a1", "a2"]) {
    await client.session(id, { owner: id[0] }).append([1], { row: { id } });
  }
  await client.session("child", { parent: "a1" }).append([1]);
  const listIds = (filter: agemem.Paged<agemem.SessionFilter>): Promise<string[]> =>
    Array.fromAsync(client.iterateSessions({ ...filter, pageSize: 2 }), ({ id }) => id);
  assert.deepEqual(await listIds({}), ["a1", "a2", "b1"]);
  assert.deepEqual(await listIds({ order: "recent" }), ["a2", "a1", "b1"]);
  assert.deepEqual(await listIds({ owner: "b" }), ["b1"]);
  assert.deepEqual(await listIds({ prefix: "a", after: "a1" }), ["a2"]);
  assert.deepEqual(await listIds({ parent: "a1" }), ["child"]);
  const [info] = await client.sessions({ limit: 1 });
  assert.deepEqual([info?.entries, info?.row?.value], [1, { id: "a1" }]);
});

test("files are imported, exported and restored, and data is erased", async (t) => {
  const [tenant, directory] = [randomUUID(), createDirectory(t)];
  const [client, target] = [createClient(t, {}, tenant), createClient(t)];
  const [linesPath, archivePath] = [join(directory, "lines"), join(directory, "archive")];
  writeFileSync(linesPath, '{"n": 1}\n{"n": 2}\n');
  const session = client.session("s", { owner: "ada" });
  assert.equal(await session.importFile(pathToFileURL(linesPath)), 2);
  await assert.rejects(session.importFile(join(directory, "no_such_file")), /no_such_file/);
  await client.remember("fact", { owner: "ada" });
  const counts = { sessions: 1, entries: 2, memories: 1 };
  assert.deepEqual(await client.exportOwner("ada", archivePath), counts);
  assert.deepEqual(await target.importArchive(archivePath), counts);
  assert.deepEqual(await target.eraseOwner("ada"), { sessions: 1, memories: 1 });
  assert.ok((await client.listTenants()).includes(tenant));
  assert.deepEqual(
    [await client.eraseIdleSessions(3600), await client.eraseIdleSessions(0)],
    [0, 1],
  );
  assert.deepEqual(await client.eraseTenant(tenant), { sessions: 0, memories: 1 });
});

test("a session.storage block configures the client, and afterAppend gets the cursor", async (t) => {
  const [calls, id]: [[Cursor, unknown][], string] = [[], randomUUID()];
  const storage = {
    backend: "postgres",
    databaseUrl: "${DATABASE_URL}",
    cache: "redis",
    redisUrl: REDIS_URL,
    redis: { keyPrefix: "configured", ttlSeconds: 300 },
  };
  const afterAppend = (cursor: Cursor, context: unknown): number => calls.push([cursor, context]);
  await using client = new agemem.Client({ session: { storage }, afterAppend, ...TIMEOUTS });
  const cursor = await client.tenant("t").session(id).append([1]);
  assert.deepEqual(calls, [[cursor, { tenant: "t" }]]);
  await client.close();
  const path = join(createDirectory(t), "config.json5");
  writeFileSync(path, JSON.stringify({ session: { storage } }));
  const reader = createClient(t, { config: path, databaseUrl: DATABASE_URL }, "t");
  assert.deepEqual([await reader.session(id).items(), reader.stats().tailsFromCache], [[1], 1]);
});

test("a failing afterAppend warns and does not fail the append", async (t) => {
  const client = createClient(t, { afterAppend: () => Promise.reject(new Error("hook failed")) });
  const warning = once(process, "warning");
  assert.equal((await client.session("s").append([1])).seq, 1);
  assert.match(String((await warning)[0]), /AgememWarning: afterAppend failed: Error: hook failed/);
});

test("every cursor argument accepts backend, sessionId, seq and rawSha256 alone", async (t) => {
  const session = createClient(t).session("s");
  const shorten = ({ backend, sessionId, seq, rawSha256 }: agemem.Cursor) => {
    return { backend, sessionId, seq, rawSha256 };
  };
  const cursor = await session.append([1], { expected: shorten(await session.cursor()) });
  const at = shorten(cursor);
  assert.equal(await session.setProjection("summary", at, "text"), true);
  assert.equal(String(await session.projection("summary", { level: at })), "text");
  await session.append([2], { expected: at });
  await assert.rejects(session.append([3], { expected: at }), ConflictError);
  const tail = await session.tail({ level: at });
  assert.deepEqual([tail.cursor, tail.items], [cursor, [1]]);
  assert.equal((await session.follow({ after: at }).next()).value?.item, 2);
  assert.deepEqual(await (await session.fork("copy", { at })).items(), [1]);
  const expected = shorten(await session.truncate(at, { entries: [3, 4] }));
  await session.pop({ expected });
  await session.replace(at, [5]);
  assert.deepEqual(await session.items(), [5, 3]);
  await assert.rejects(session.page({ at }), agemem.HistoryGoneError);
});

test("listings, pages and rows keep their decoded values when copied", async (t) => {
  const client = createClient(t);
  const [session, row, item] = [client.session("s"), { title: "Trip" }, { role: "user" }];
  const after = await session.cursor();
  await session.append([item], { row });
  const copyFunctions: (<Value extends object>(value: Value) => Value)[] = [
    (value) => JSON.parse(JSON.stringify(value)) as typeof value,
    (value) => ({ ...value }),
    (value) => structuredClone(value),
  ];
  for (const copyValue of copyFunctions) {
    const [info] = await client.sessions();
    assert.deepEqual(copyValue(info ?? assert.fail()).row?.value, row);
    assert.deepEqual(copyValue((await session.row()) ?? assert.fail()).value, row);
    assert.deepEqual(copyValue(await session.page()).entries[0]?.item, item);
    assert.deepEqual(copyValue(await session.tail()).items, [item]);
    assert.deepEqual(copyValue(await session.window({ maxEntries: 1 })).items, [item]);
    for (const entries of [session.iterateEntries(), session.follow({ after })]) {
      assert.deepEqual(copyValue((await entries.next()).value ?? assert.fail()).item, item);
    }
  }
});

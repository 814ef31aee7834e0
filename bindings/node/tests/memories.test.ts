import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";

import { ConflictError, type Memory, NotFoundError } from "agemem";

import { bypassTypes, createClient, waitUntil } from "./support.ts";

const DAY_MS = 86_400_000;

function listIds(memories: (Memory | null)[]): (string | undefined)[] {
  return memories.map((memory) => memory?.id);
}

test("remember, update and consolidate store every field", async (t) => {
  const client = createClient(t);
  const fields = {
    owner: "ada",
    type: "semantic",
    importance: 0.9,
    halfLifeDays: 30,
    sensitive: false,
    metadata: { topic_name: "diet" },
  } as const;
  const stored = await client.remember("no nuts", {
    id: "m",
    ageDays: 2,
    expiresIn: 86_400,
    ...fields,
  });
  assert.partialDeepStrictEqual(await client.recall("m"), {
    id: "m",
    content: "no nuts",
    ...fields,
  });
  const toDays = (time: Date | null): number => Math.round((Number(time) - Date.now()) / DAY_MS);
  assert.deepEqual([toDays(stored.formedAt), toDays(stored.expiresAt)], [-2, 1]);
  assert.ok(stored.cachedUntil instanceof Date);

  const changes = { content: "no fish", importance: 0.2, expectedVersion: stored.version };
  const updated = await client.update("m", changes);
  assert.partialDeepStrictEqual(updated, { ...fields, content: "no fish", importance: 0.2 });
  await assert.rejects(client.update("m", changes), ConflictError);
  await assert.rejects(client.update("missing", { content: "x" }), NotFoundError);

  const merged = await client.consolidate(new Set(["m"]), "diet", { id: "n", type: "working" });
  assert.partialDeepStrictEqual(merged, {
    id: "n",
    content: "diet",
    owner: "ada",
    type: "working",
  });
  assert.deepEqual(listIds(await client.recallMany(["m", "n"])), [undefined, "n"]);
  assert.deepEqual([await client.forget("n"), await client.forget("n")], [true, false]);
});

test("memories are listed, searched, archived and warmed", async (t) => {
  const client = createClient(t);
  await client.remember("likes green tea", { id: "a1", owner: "ada", metadata: { n: 1 } });
  await client.remember("green bicycle", { id: "a2", owner: "ada", type: "semantic" });
  await client.remember("drinks tea", { id: "b1", owner: "bob", ageDays: 365 });
  const iterated = await Array.fromAsync(client.iterateMemories({ pageSize: 2 }));
  assert.deepEqual(listIds(iterated), ["a1", "a2", "b1"]);
  assert.deepEqual(listIds(await client.memories({ prefix: "a", after: "a1" })), ["a2"]);
  assert.deepEqual(listIds(await client.memories({ metadata: { n: 1 } })), ["a1"]);
  assert.deepEqual(listIds(await client.searchMemories("green tea", { limit: 1 })), ["a1"]);
  assert.deepEqual(listIds(await client.searchMemories("tea", { owner: "bob" })), ["b1"]);
  assert.deepEqual(listIds(await client.searchMemories("green", { type: "semantic" })), ["a2"]);
  assert.equal(await client.archive(), 1);
  assert.equal(await client.warm({ maxBytes: 0 }), 0);
});

test("rememberMany, renewMemories and listMemoryPrefixes work on several memories", async (t) => {
  const client = createClient(t);
  await client.remember("old", { id: "old", owner: "ada" });
  const memories = ["a/1", "a/2", "b/1"].map((id, n) => ({
    id,
    content: "tea",
    metadata: { n },
    expiresIn: 600,
  }));
  const stored = await client.rememberMany(memories, { forget: ["old"], owner: "ada" });
  assert.partialDeepStrictEqual(stored[1], { id: "a/2", owner: "ada", metadata: { n: 1 } });
  assert.ok(stored[1]?.createdAt instanceof Date);
  assert.deepEqual(listIds(await client.renewMemories(["old", "b/1"])), [undefined, "b/1"]);
  assert.deepEqual(await client.listMemoryPrefixes("/"), ["a/", "b/"]);
  assert.deepEqual(await client.listMemoryPrefixes("/", { after: "a/" }), ["b/"]);
  await client.remember("tea", { id: "c", metadata: { n: 3 } });
  assert.deepEqual(listIds(await client.memories({ order: "recent", limit: 1 })), ["c"]);
  const filter = { metadata: { n: { $gte: 2 } }, offset: 1 };
  assert.deepEqual(listIds(await client.memories(filter)), ["c"]);
  const found = await client.searchMemories("tea", filter);
  assert.deepEqual(
    found.map(({ score }) => typeof score),
    ["number"],
  );
});

test("TTL calls, health and metrics report the cache", async (t) => {
  const client = createClient(t);
  const attributes = { importance: 0, type: "semantic", ageDays: 1, halfLifeDays: 1 } as const;
  assert.equal(await client.calculateTtl(attributes), 86_400);
  await client.remember("fact", { id: "m" });
  const extension = await client.extendTtl("m", { accesses: 7, importance: 1 });
  assert.ok(extension && extension.ttl > extension.remaining);
  assert.equal(await client.extendTtl("missing"), null);
  const health = await client.health();
  assert.ok(health.byType.episodic.totalKeys > 0 && health.last24h.openingKeys >= 0);
  await client.recall("m", { level: "cached" });
  assert.equal(client.stats().memoriesFromCache, 1);
  assert.match(client.renderMetrics(), /reads_total\{kind="memory",tier="redis"\} 1/);
});

test("getOrLoad runs one loader for concurrent callers, and refreshes stale data", async (t) => {
  const client = createClient(t);
  let loadCount = 0;
  const load = () => client.getOrLoad("k", () => `v${++loadCount}`, { ttl: 60, stale: 60 });
  const results = await Promise.all(Array.from({ length: 20 }, load));
  assert.deepEqual(new Set(results.map(({ value }) => String(value))), new Set(["v1"]));
  assert.match((await load()).cacheControl, /private.*stale-while-revalidate=60/);
  assert.ok(await client.invalidate("k", { soft: true }));
  assert.partialDeepStrictEqual(await load(), { origin: "stale", value: Buffer.from("v1") });
  await waitUntil(async () => String((await load()).value) === "v2");
  assert.equal((await client.getOrLoad("absent", () => undefined, { ttl: 60 })).value, null);
});

test("a loader's failure reaches its caller and frees the key", async (t) => {
  const [client, failure] = [createClient(t), new Error("origin is down")];
  const load = client.getOrLoad("k", () => Promise.reject(failure), { ttl: 60 });
  await assert.rejects(load, (error) => error === failure);
  await assert.rejects(
    client.getOrLoad("k", () => bypassTypes({}), { ttl: 60 }),
    TypeError,
  );
  assert.equal((await client.getOrLoad("k", () => "v", { ttl: 60 })).origin, "loader");
});

test("the lease of a hung loader passes to a caller in this or another client", async (t) => {
  const tenant = randomUUID();
  const [client, otherClient] = [createClient(t, {}, tenant), createClient(t, {}, tenant)];
  for (const [key, waiter] of Object.entries({ same: client, other: otherClient })) {
    const [started, controller] = [Promise.withResolvers<void>(), new AbortController()];
    const hang = (): Promise<never> => new Promise(() => started.resolve());
    const hung = client.getOrLoad(key, hang, {
      ttl: 60,
      loadTimeout: 0.3,
      signal: controller.signal,
    });
    await started.promise;
    const loaded = await waiter.getOrLoad(key, () => "v", { ttl: 60 });
    assert.deepEqual([String(loaded.value), loaded.origin], ["v", "loader"]);
    controller.abort();
    await assert.rejects(hung, { name: "AbortError" });
  }
});

test("update with expiresIn null removes the expiry, and with undefined keeps it", async (t) => {
  const client = createClient(t);
  const { id, expiresAt } = await client.remember("fact", { expiresIn: 600 });
  assert.deepEqual((await client.update(id, { expiresIn: undefined })).expiresAt, expiresAt);
  await client.update(id, { expiresIn: null });
  for (const level of ["strict", "cached"] as const) {
    assert.equal((await client.recall(id, { level }))?.expiresAt, null);
  }
});

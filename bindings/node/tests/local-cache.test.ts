import assert from "node:assert/strict";
import { test } from "node:test";
import { setImmediate } from "node:timers/promises";

import { createClient } from "./support.ts";

const MEBIBYTE = 1 << 20;

async function measureHeap(): Promise<number> {
  await setImmediate();
  assert.ok(gc, "run with --expose-gc");
  gc();
  return process.memoryUsage().heapUsed;
}

/** Adds a member to every object and array in `value`. */
function mutateContainers(value: unknown): void {
  if (typeof value === "object" && value !== null) {
    Object.values(value).forEach(mutateContainers);
    Object.assign(value, { 0: "mutated" });
  }
}

/** About 1 MiB of JSON, in entries that are flat, nested or outside Latin-1. */
function createEntries(): unknown[] {
  return Array.from({ length: 300 }, (_, index) => [
    { role: "user", content: `${index}`.padEnd(1500, "x") },
    {
      parts: Array.from({ length: 20 }, (_, part) => ({
        type: "text",
        values: [index, part + 0.5],
      })),
    },
    { content: `${index}語`.padEnd(1000, "x") },
  ]).flat();
}

for (const localCacheBytes of [undefined, 0]) {
  test(`mutating a result changes no other read, localCacheBytes=${localCacheBytes}`, async (t) => {
    const session = createClient(t, { localCacheBytes }).session("s");
    const texts = [
      '{"role":"user","content":"flat"}',
      '{"content":[{"text":"a"},[1,{}],[]],"meta":{"tags":["x"]},"none":null}',
      '{"__proto__":{"polluted":[1]},"a":{"__proto__":1},"b":{"__proto__":null}}',
      '{"constructor":{"prototype":{}},"container":[],"nestedKeys":[0],"body":"1"}',
      "[[]]",
      "null",
    ];
    await session.append(texts);
    for (let read = 0; read < 3; read++) {
      const tail = await session.tail();
      for (const items of [tail.items, await session.items(), await session.items({ limit: 9 })]) {
        assert.deepEqual(items, JSON.parse(`[${texts.join()}]`));
        assert.deepEqual(
          items.map((item) => JSON.stringify(item)),
          texts,
        );
        mutateContainers(items);
      }
      assert.deepEqual(tail.entries.map(String), texts);
      tail.entries.forEach((entry) => entry.fill(0));
    }
    assert.deepEqual(Object.keys(Object.prototype), []);
  });
}

test("decoded entries count toward the cache, and leave the heap on erase", async (t) => {
  const client = createClient(t);
  const session = client.session("s");
  for (let batch = 0; batch < 4; batch++) {
    await session.append(createEntries());
  }
  const byteCount = 4 * JSON.stringify(createEntries()).length;
  const emptyHeap = await measureHeap();
  await session.items().then(() => undefined);
  const templateBytes = (await measureHeap()) - emptyHeap;
  assert.ok(templateBytes > byteCount, `${templateBytes} bytes of templates`);
  assert.ok(client.stats().localCacheBytes > byteCount + templateBytes);
  await session.erase();
  assert.ok((await measureHeap()) - emptyHeap < MEBIBYTE);
});

test("evicted entries leave the heap, and their ids serve other entries", async (t) => {
  const client = createClient(t, { localCacheBytes: 8 * MEBIBYTE });
  const emptyHeap = await measureHeap();
  const createEntry = (id: number, index: number): unknown => [`${id} ${index}`.padEnd(10_000)];
  for (let round = 0; round < 2; round++) {
    for (let id = 0; id < 20; id++) {
      const entries = Array.from({ length: 100 }, (_, index) => createEntry(id, index));
      await client.session(`${id}`).append(round === 0 ? entries : []);
      assert.deepEqual(await client.session(`${id}`).items(), entries);
    }
  }
  assert.ok(client.stats().localCacheSessions < 5);
  assert.ok((await measureHeap()) - emptyHeap < 8 * MEBIBYTE);
});

test("an attachment survives appends, and is dropped with the cached entries", async (t) => {
  const client = createClient(t);
  const session = client.session("s");
  const cursor = await session.append([1]);
  assert.equal(session.setAttachment(cursor, {}, 100), false);
  await session.items();
  assert.ok(session.setAttachment(cursor, { derived: 1 }, 100));
  await session.append([2]);
  assert.deepEqual(client.session("s").getAttachment(), { derived: 1 });
  const reference = new WeakRef(session.getAttachment() as object);
  await session.erase();
  await measureHeap();
  assert.deepEqual([session.getAttachment(), reference.deref()], [undefined, undefined]);
});

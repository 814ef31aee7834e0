import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";

import { Client, decodeEntry, encodeJson, Entry, InvalidError } from "agemem";

import { bypassTypes, connectPostgres, createClient } from "./support.ts";

function createNestedArray(depth: number): unknown {
  return JSON.parse("[".repeat(depth) + "]".repeat(depth));
}

test("JSON text is read back byte for byte from every tier", async (t) => {
  const texts = [
    '"\\u0000"',
    '"\\ud800"',
    '"😀"',
    "123456789012345678901234567890",
    '{"zebra":1, "alpha":2}',
  ];
  const tenant = randomUUID();
  const writer = createClient(t, {}, tenant);
  await writer
    .session("s")
    .append([...texts.slice(0, 3), ...texts.slice(3).map((text) => Buffer.from(text))]);
  await writer.close();
  const [reader, coldReader] = [{}, { keyPrefix: "cold" }].map((options) =>
    createClient(t, options, tenant),
  ) as [Client, Client];
  for (const client of [reader, reader, coldReader]) {
    const { entries, items } = await client.session("s").tail();
    assert.deepEqual(entries.map(String), texts);
    assert.deepEqual(items, JSON.parse(`[${texts.join()}]`));
  }
  assert.partialDeepStrictEqual(reader.stats(), { tailsFromCache: 1, tailsFromLocal: 1 });
  assert.equal(coldReader.stats().tailsFromDatabase, 1);
});

test("lone surrogates survive in values and in JSON text, and are rejected in ids", async (t) => {
  const client = createClient(t);
  await client.session("\ufffd").append([{ "\udc00": "\ud800\0😀" }, '"\ud800😀"']);
  assert.deepEqual(await client.session("\ufffd").items(), [
    { "\udc00": "\ud800\0😀" },
    "\ud800😀",
  ]);
  assert.throws(() => client.session("\ud800"), /lone surrogate/);
  await assert.rejects(client.recall("\ud800"), InvalidError);
});

test("encodeJson agrees with JSON.stringify, and keeps what that would lose", () => {
  const value = {
    skipped: undefined,
    list: [undefined, () => 1, -0, 1e21, 0.1, Object("boxed") as unknown],
    date: new Date(0),
    exact: JSON.rawJSON("123456789012345678901234567890"),
    bare: Object.assign(Object.create(null) as object, { toJSON: 1 }),
  };
  assert.equal(encodeJson(value), JSON.stringify(value));
  const containers = [new Map([["a", new Set([1])]]), Buffer.from("hi"), new Float32Array([0.5])];
  assert.equal(encodeJson(containers), '[{"a":[1]},"aGk=",[0.5]]');
});

test("binary entries are returned as separate buffers", async (t) => {
  const [session, data] = [createClient(t).session<Buffer>("s"), Buffer.from([0, 255, 1])];
  await session.append([
    new Entry(data, { binary: true }),
    new Entry(Buffer.of(), { binary: true }),
  ]);
  (await session.items())[0]?.fill(7);
  const { entries, items } = await session.tail();
  assert.deepEqual(items, [data, Buffer.of()]);
  assert.deepEqual(entries.map(decodeEntry), items);
});

test("a write rejects what a read could not return", async (t) => {
  const session = createClient(t).session("s");
  const cyclic: unknown[] = [];
  cyclic.push(cyclic);
  const cases: [unknown, RegExp][] = [
    [createNestedArray(201), /InvalidError.*deeper than 200/],
    [createNestedArray(200_000), /InvalidError.*deeper than 200/],
    ["[".repeat(1000) + "]".repeat(1000), /InvalidError.*200/],
    ["9".repeat(5000), /InvalidError.*4300/],
    [cyclic, /InvalidError.*contains itself/],
    [{ n: NaN }, /InvalidError.*NaN/],
    ["hello", /InvalidError.*not one JSON value/],
    ["", /InvalidError.*not one JSON value/],
    [Array.from({ length: 70 }).fill("x".repeat(1 << 20)), /InvalidError.*64 MiB/],
    [{ n: 1n }, /TypeError.*bigint/],
    [Promise.resolve(1), /TypeError.*Promise/],
    [undefined, /TypeError.*undefined/],
  ];
  for (const [entry, expected] of cases) {
    await assert.rejects(session.append([1, entry]), expected);
  }
  await session.append([createNestedArray(200)]);
  assert.deepEqual(await session.items(), [createNestedArray(200)]);
});

test("entries that bypassed validation are read without a stack overflow", async (t) => {
  const [tenant, connection] = [randomUUID(), await connectPostgres(t)];
  const client = createClient(t, {}, tenant);
  await client.ready();
  const sql = "select agemem.append_entries($1, $2, '{a}', $3, null, null, null, true)";
  await connection.query(sql, [tenant, "deep", [Buffer.from("[".repeat(1e5) + "]".repeat(1e5))]]);
  await connection.query(sql, [tenant, "broken", [Buffer.from("{secret")]]);
  for (let read = 0; read < 2; read++) {
    const [item] = await client.session<unknown[]>("deep").items();
    assert.equal(item?.splice(0).length, 1);
    await assert.rejects(client.session("broken").items(), /a stored entry is not JSON$/);
  }
});

test("oversized input is rejected before it is consumed", async (t) => {
  const client = createClient(t);
  let yieldedCount = 0;
  function* generateEntries(): Generator<string> {
    while (yieldedCount++ < 30_000_000) {
      yield "1";
    }
  }
  await assert.rejects(client.session("s").append(generateEntries()), /limit of 1,000,000/);
  assert.equal(yieldedCount, 1_000_001);
  await assert.rejects(client.recallMany(generateEntries()), InvalidError);
  await assert.rejects(client.recallMany(Object.assign([], { length: 2 ** 32 - 1 })), InvalidError);
  assert.throws(() => new Client({ poolSize: 10 ** 12 }), /InvalidError: poolSize=1000000000000/);
  assert.throws(
    () => new Client({ session: bypassTypes(createNestedArray(200_000)) }),
    InvalidError,
  );
});

test("a missing tenant, a misspelt option or a wrong type is named in the error", async (t) => {
  const client = createClient(t);
  const session = client.session("s");
  for (const tenant of [null, undefined]) {
    assert.throws(() => client.tenant(bypassTypes(tenant)), /TypeError: tenant must be a string/);
    assert.throws(() => Client.fromUrl({ tenant: bypassTypes(tenant) }), TypeError);
  }
  assert.throws(() => client.tenant(""), InvalidError);
  assert.throws(() => client.session("s", bypassTypes({ onwer: "a" })), /unknown option "onwer"/);
  assert.throws(() => new Client(bypassTypes("postgres://")), /options must be an object/);
  assert.throws(() => new Entry(1, { tokens: -1 }), RangeError);
  await assert.rejects(session.append(bypassTypes({ role: "user" })), /not one entry/);
  await assert.rejects(session.append("[1]"), /not one entry/);
  await assert.rejects(
    session.items({ maxTokens: 0.5 }),
    /TypeError: maxTokens must be an integer/,
  );
  await assert.rejects(session.items({ maxTokens: -1 }), /RangeError: maxTokens=-1/);
  await assert.rejects(session.tail(bypassTypes(50)), /options must be an object, not number/);
  await assert.rejects(client.recallMany("abc"), /ids must be a list of strings/);
});

test("any argument to any call gives a result or an Error", async (t) => {
  const client = createClient(t);
  const { proxy: revokedProxy, revoke } = Proxy.revocable({}, {});
  revoke();
  const values: unknown[] = [
    undefined,
    null,
    NaN,
    -1,
    2 ** 70,
    1n,
    "",
    "\0",
    Symbol(),
    () => 1,
    [[[]]],
    [null],
    {},
    revokedProxy,
    new Float64Array(1),
    new DataView(new ArrayBuffer(1)),
    { encodedEntries: [null] },
    { encodedEntries: 1 },
    { signal: 1 },
  ];
  let callCount = 0;
  for (const receiver of [client, client.session("s")]) {
    const names = Object.getOwnPropertyNames(Object.getPrototypeOf(receiver));
    // `warm` has no required argument, and reads the memories of the other tests.
    for (const name of names.filter((name) => !["constructor", "close", "warm"].includes(name))) {
      const method = Reflect.get(receiver, name) as (...values: unknown[]) => unknown;
      for (const value of values) {
        try {
          await method.call(receiver, value, value);
        } catch (error) {
          assert.ok(error instanceof Error && error.name !== "InternalError", String(error));
        }
        callCount++;
      }
    }
  }
  assert.ok(callCount > 700);
});

test("an Entry of a second copy of the package is stored as its body", async (t) => {
  const url = `${new URL("encoding.js", import.meta.resolve("agemem")).href}?copy`;
  const { Entry: OtherEntry } = (await import(url)) as { Entry: typeof Entry };
  assert.notEqual(OtherEntry, Entry);
  const session = createClient(t).session("s");
  const lookalike = { body: 1, id: "b", tokens: 1, pinned: true, binary: false };
  await session.append([new OtherEntry({ n: 1 }, { id: "a" }), lookalike, null]);
  assert.deepEqual(await session.items(), [{ n: 1 }, lookalike, null]);
  assert.equal((await session.page()).entries[0]?.id, "a");
});

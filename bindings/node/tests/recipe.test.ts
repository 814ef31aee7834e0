import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test, type TestContext } from "node:test";

import { createClient as createRedisClient } from "redis";

import { formatKey, RecipeClient, type Servers } from "./recipe-client.ts";
import { connectPostgres, createClient, REDIS_URL } from "./support.ts";

const [TENANT, ID] = ["a:b", "@{odd id}% é"];

/** The servers, and a recipe client and an agemem client with a new key prefix and tenant. */
async function createClients(t: TestContext) {
  const [prefix, postgres] = [randomUUID(), await connectPostgres(t)];
  const redis = await createRedisClient({ url: REDIS_URL }).connect();
  t.after(() => redis.close());
  const servers: Servers = {
    query: async <Row>(sql: string, values: unknown[]) =>
      (await postgres.query(sql, values)).rows as Row[],
    sendCommand: (command) => redis.sendCommand(command),
    redisTimeoutMs: 10_000,
  };
  const tenant = TENANT + prefix;
  const client = createClient(t, { keyPrefix: prefix, localCacheBytes: 0 }, tenant);
  await client.ready();
  const createRecipeClient = (overrides: Partial<Servers> = {}, owner = "ada"): RecipeClient =>
    new RecipeClient({ ...servers, ...overrides }, prefix, tenant, owner);
  return { servers, client, createRecipeClient, prefix, key: formatKey(prefix, tenant, ID) };
}

test("the recipe shares a session and its cache with the package", async (t) => {
  const { client, createRecipeClient } = await createClients(t);
  const [recipe, session] = [createRecipeClient(), client.session(ID, { owner: "ada" })];
  await session.append([1]);
  await client.close();
  const cursor = await recipe.append(ID, ["2"]);
  assert.deepEqual(await recipe.readTail(ID, 50), { entries: ["1", "2"], source: "Redis" });
  assert.deepEqual(
    await session.tail(),
    await session.tail({ level: JSON.parse(cursor) as never }),
  );
  assert.partialDeepStrictEqual(client.stats(), { tailsFromCache: 2, tailsFromDatabase: 0 });
});

test("a cached read does not trust an untagged cursor", async (t) => {
  const { client, createRecipeClient } = await createClients(t);
  await createRecipeClient().append(ID, ["1"]);
  await createRecipeClient({ sendCommand: () => Promise.resolve(null) }).append(ID, ["2"]);
  assert.deepEqual(await client.session(ID).items({ level: "cached" }), [1, 2]);
});

test("the recipe falls back to Postgres for a lost cache write and for holes", async (t) => {
  const { createRecipeClient } = await createClients(t);
  const recipe = createRecipeClient();
  const frozen = createRecipeClient({
    sendCommand: () => new Promise(() => undefined),
    redisTimeoutMs: 5,
  });
  await recipe.append(ID, ["1"]);
  await frozen.append(ID, ["2"]);
  for (const source of ["Postgres", "Redis"]) {
    assert.deepEqual(await recipe.readTail(ID, 50), { entries: ["1", "2"], source });
  }
  for (const text of ["x".repeat(70_000), `ghp_${"a1B2".repeat(9)}`]) {
    await recipe.append(ID, [`"${text}"`]);
    assert.deepEqual(await recipe.readTail(ID, 1), { entries: [`"${text}"`], source: "Postgres" });
  }
});

test("the SQL functions reject another owner and invalid entries", async (t) => {
  const { createRecipeClient } = await createClients(t);
  await createRecipeClient().append(ID, ["1"]);
  const other = createRecipeClient({}, "bob");
  await assert.rejects(other.readTail(ID, 50), { code: "AG007" });
  await assert.rejects(other.append(ID, ["2"]), { code: "AG007" });
  await assert.rejects(other.eraseSession(ID), { code: "AG007" });
  await assert.rejects(createRecipeClient().append(ID, ["{"]), { code: "22023" });
});

test("a retry stores an append once, and fences a late first attempt", async (t) => {
  const { servers, createRecipeClient } = await createClients(t);
  for (const isFirstAttemptLate of [false, true]) {
    let sendFirstAttempt: (() => Promise<unknown>) | undefined;
    const query = async <Row>(sql: string, values: unknown[]): Promise<Row[]> => {
      if (sendFirstAttempt !== undefined) {
        return await servers.query(sql, values);
      }
      sendFirstAttempt = () => servers.query(sql, values);
      await (isFirstAttemptLate ? undefined : sendFirstAttempt());
      throw new Error("connection lost");
    };
    const [recipe, id] = [createRecipeClient({ query }), randomUUID()];
    await recipe.append(id, ["1"]);
    assert.deepEqual((await recipe.readTail(id, 50)).entries, ["1"]);
    await recipe.eraseSession(id);
    await assert.rejects(sendFirstAttempt!(), { code: "AG004" });
  }
});

test("an erasure by the recipe removes the cached copy and its purge", async (t) => {
  const { servers, createRecipeClient, prefix, key } = await createClients(t);
  const recipe = createRecipeClient();
  await recipe.append(ID, ["1"]);
  assert.notEqual(await servers.sendCommand(["CTX.CURSOR", key]), null);
  await recipe.eraseSession(ID);
  assert.equal(await servers.sendCommand(["CTX.CURSOR", key]), null);
  assert.deepEqual(
    await servers.query("select from agemem.purges where prefix = $1", [prefix]),
    [],
  );
});

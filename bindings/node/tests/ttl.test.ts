import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";

import { calculateTTL, extendTTL, getCacheHealth, InvalidError, setMemoryWithTTL } from "agemem";
import {
  getMemory,
  getMemoryBytes,
  MAX_TTL_SECONDS,
  MIN_TTL_SECONDS,
  type TTLParams,
} from "agemem";
import { createClient as createRedisClient } from "redis";

import { createClient, REDIS_URL, runModule } from "./support.ts";

const HOUR_SECONDS = 3600;

test("calculateTTL follows importance, type, age and the bounds", () => {
  const cases: [TTLParams, number][] = [
    [{ importance: 0 }, 24 * HOUR_SECONDS],
    [{ importance: 1 }, 60 * HOUR_SECONDS],
    [{ importance: 0, type: "working", accessCount: 3 }, 14.4 * HOUR_SECONDS],
    [{ importance: 0, ageInDays: 7 }, 12 * HOUR_SECONDS],
    [{ importance: 0, ageInDays: 7, halfLifeDays: 0.1 }, MIN_TTL_SECONDS],
    [{ importance: 1, accessCount: 100, type: "procedural" }, MAX_TTL_SECONDS],
    [{ importance: 1, type: "archival" }, 0],
  ];
  assert.deepEqual(
    cases.map(([params]) => calculateTTL(params)),
    cases.map(([, ttl]) => ttl),
  );
  assert.throws(() => calculateTTL({ importance: 2 }), InvalidError);
  assert.throws(() => calculateTTL({ importance: 1, halfLifeDays: 0 }), /halfLifeDays=0/);
});

test("calculateTTL agrees with the module", async (t) => {
  const attributes = { importance: 0.37, type: "working", halfLifeDays: 3 } as const;
  assert.equal(
    calculateTTL({ ...attributes, accessCount: 5, ageInDays: 2 }),
    await createClient(t).calculateTtl({ ...attributes, accesses: 5, ageDays: 2 }),
  );
});

test("calculateTTL needs no server, and reads its settings from the environment", async () => {
  const source = `
    import { calculateTTL, getCacheHealth, MIN_TTL_SECONDS } from "agemem";
    console.log(calculateTTL({ importance: 1, ageInDays: 7 }), MIN_TTL_SECONDS);
    await getCacheHealth().catch((error) => console.log(error.message));
    process.env.MAX_TTL_SECONDS = "soon";
    try { calculateTTL({ importance: 1 }); } catch (error) { console.log(error.message); }`;
  const settings = { BASE_TTL_SECONDS: "100", MIN_TTL_SECONDS: "5", DECAY_AWARE_TTL: "false" };
  const output = await runModule(source, { ...settings, DATABASE_URL: "", REDIS_URL: "" });
  assert.match(output, /^250 5\n.*REDIS_URL is not set\nMAX_TTL_SECONDS="soon" must be a number/);
});

test("setMemoryWithTTL, extendTTL and getCacheHealth need only Redis", async (t) => {
  const databaseUrl = process.env["DATABASE_URL"];
  delete process.env["DATABASE_URL"];
  t.after(() => (process.env["DATABASE_URL"] = databaseUrl));
  const redis = await createRedisClient({ url: REDIS_URL }).connect();
  t.after(() => redis.close());
  const [key, params] = [`memory:${randomUUID()}`, { importance: 0.2, type: "working" } as const];

  assert.ok((await getCacheHealth()).totalKeys >= 0);
  const stored = await setMemoryWithTTL({ key, value: "text", ...params });
  assert.deepEqual([stored.success, stored.key], [true, key]);
  assert.ok(Math.abs(stored.ttl / calculateTTL(params) - 1) <= 0.1);
  assert.ok(Math.abs(Number(stored.expiresAt) - (await redis.pExpireTime(key))) <= 1000);
  const extended = await extendTTL({ key, accessCount: 7, ...params });
  assert.ok(extended.success && extended.remainingTTL <= stored.ttl);
  assert.ok(Math.abs(extended.newTTL - 2.2 * extended.remainingTTL) < 5);
  assert.equal(await redis.sendCommand(["AGEMEM.GET", key]), "text");
  const health = await getCacheHealth();
  assert.ok([health.totalKeys, health.avgTTL, health.hitRate, health.memoryUsage].every(Boolean));
  assert.ok(Object.values(health).every(Number.isFinite));

  const declined = await setMemoryWithTTL({
    key: "a",
    value: "x",
    importance: 1,
    type: "archival",
  });
  assert.deepEqual([declined.success, declined.ttl], [false, 0]);
  assert.equal((await extendTTL({ key: "a", accessCount: 1, importance: 1 })).success, false);
});

test("setMemoryWithTTL and extendTTL follow this process's TTL variables", async (t) => {
  const variables = { BASE_TTL_SECONDS: "200", MIN_TTL_SECONDS: "5", MAX_TTL_SECONDS: "900" };
  Object.assign(process.env, variables);
  t.after(() => Object.keys(variables).forEach((name) => delete process.env[name]));
  const key = randomUUID();
  const setMemory = async (params: TTLParams, value = "text"): Promise<number> =>
    (await setMemoryWithTTL({ key, value, ...params })).ttl;

  assert.equal(await setMemory({ importance: 1, type: "procedural" }), 900);
  assert.equal(await setMemory({ importance: 0, type: "working" }), 50);
  assert.equal(await getMemory({ key }), "text");
  const extendMemory = () => extendTTL({ key, accessCount: 31, importance: 1 });
  assert.ok((await extendMemory()).remainingTTL <= 50);
  assert.deepEqual([(await extendMemory()).newTTL, (await extendMemory()).newTTL], [900, 900]);
  assert.equal(await setMemory({ importance: 1 }, `Authorization: Bearer ${randomUUID()}`), 0);
  assert.equal(await setMemory({ importance: 1, type: "archival" }), 0);

  Object.assign(process.env, { BASE_TTL_SECONDS: "9000000", MAX_TTL_SECONDS: "9000000" });
  assert.equal(await setMemory({ importance: 1 }), MAX_TTL_SECONDS);
});

test("getMemory and getMemoryBytes read a value, or null", async () => {
  const [key, value] = [randomUUID(), Buffer.of(255, 0)];
  assert.deepEqual([await getMemory({ key }), await getMemoryBytes({ key })], [null, null]);
  await setMemoryWithTTL({ key, value, importance: 1 });
  assert.deepEqual(await getMemoryBytes({ key }), value);
});

// The Node package beside a list on node-redis and a jsonb table on pg, and each call beside the
// same call in Python. It runs under `agemem-lab with`: node benchmarks/node_sessions.ts [turns] [calls]

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";

import type { AgentInputItem } from "@openai/agents";
import { Client } from "agemem";
import { AgememSession } from "agemem/openai-agents";
import pg from "pg";
import { createClient } from "redis";

interface Store {
  getItems(limit?: number): Promise<unknown[]>;
  addItems(items: AgentInputItem[]): Promise<void>;
}

/** A timed call, and the untimed one that prepares it. */
type TimedCall = [run: (prepared: never) => unknown, prepare?: () => Promise<unknown>];

const WARM_UP_ROUND_COUNT = 3;
const ROUND_COUNT = 12;
const TURNS_PER_ROUND = 40;
const CALL_ROUND_COUNT = 5;
const CALLS_PER_ROUND = 20;
const LINES = readFileSync(process.env["AGEMEM_TRANSCRIPT"] ?? "", "utf8")
  .split("\n")
  .filter(Boolean);

function createItems(start: number, count: number): AgentInputItem[] {
  return Array.from({ length: count }, (_, offset) => ({
    role: "user",
    content: LINES[(start + offset) % LINES.length] ?? "",
  }));
}

function getPercentile(values: number[], fraction: number): number {
  return values.toSorted((a, b) => a - b)[Math.floor(values.length * fraction)] ?? NaN;
}

/** A turn is a read and two writes, through a new session object. */
async function timeTurn(openStore: () => Store, length: number, limit?: number): Promise<number> {
  const pair = createItems(length, 2);
  const startedAt = performance.now();
  const store = openStore();
  const items = await store.getItems(limit);
  await store.addItems(pair.slice(0, 1));
  await store.addItems(pair.slice(1));
  const milliseconds = performance.now() - startedAt;
  assert.equal(items.length, limit ?? length);
  assert.deepEqual(items.slice(-2), createItems(length - 2, 2));
  return milliseconds;
}

async function compareTurns(client: Client): Promise<void> {
  const redis = await createClient({ url: process.env["REDIS_URL"] }).connect();
  const pool = new pg.Pool({ connectionString: process.env["DATABASE_URL"] });
  await pool.query(`create table bench_items (
    session text, id bigserial, item jsonb not null, primary key (session, id))`);
  const stores: Record<string, (id: string) => Store> = {
    agemem: (id) => new AgememSession(id, client),
    redis: (id) => ({
      getItems: async (limit = 0) =>
        (await redis.lRange(id, -limit, -1)).map((text) => JSON.parse(text) as unknown),
      addItems: async (items) => {
        await redis.rPush(
          id,
          items.map((item) => JSON.stringify(item)),
        );
      },
    }),
    pg: (id) => ({
      getItems: async (limit) => {
        const { rows } = await pool.query<{ item: unknown }>({
          name: "get",
          text: "select item from bench_items where session = $1 order by id desc limit $2",
          values: [id, limit],
        });
        return rows.map((row) => row.item).reverse();
      },
      addItems: async (items) => {
        await pool.query({
          name: "add",
          text: "insert into bench_items (session, item) select $1, unnest($2::jsonb[])",
          values: [id, items.map((item) => JSON.stringify(item))],
        });
      },
    }),
  };
  console.log(
    "\n| A turn: get, add, add | node-redis, ms | pg, ms | agemem, ms | agemem p99 | " +
      "As fast as node-redis | As pg |\n|---|---|---|---|---|---|---|",
  );
  const cases: [string, number, number?][] = [
    ["Last 50", 500, 50],
    ["Whole, about 500", 500],
    ["Whole, about 2,000", 2000],
  ];
  for (const [title, meanLength, limit] of cases) {
    const times: Record<string, number[]> = { agemem: [], redis: [], pg: [] };
    // Each round has a new history, so that its length stays near the mean. Its first read is cold.
    for (let round = -WARM_UP_ROUND_COUNT; round < ROUND_COUNT; round++) {
      const [id, startLength] = [`${title} ${round}`, meanLength - TURNS_PER_ROUND];
      for (const openStore of Object.values(stores)) {
        await openStore(id).addItems(createItems(0, startLength));
      }
      if (round < 0) {
        await pool.query("analyze bench_items");
      }
      const rotated = [...Object.entries(stores), ...Object.entries(stores)];
      const firstIndex = Math.abs(round) % 3;
      for (const [name, openStore] of rotated.slice(firstIndex, firstIndex + 3)) {
        for (let turn = 0; turn < TURNS_PER_ROUND; turn++) {
          const milliseconds = await timeTurn(() => openStore(id), startLength + 2 * turn, limit);
          if (round >= 0) {
            times[name]?.push(milliseconds);
          }
        }
      }
    }
    const [own = NaN, ...peers] = Object.values(times).map((values) => getPercentile(values, 0.5));
    const milliseconds = [...peers, own, getPercentile(times["agemem"] ?? [], 0.99)];
    const cells = [
      ...milliseconds.map((value) => value.toFixed(2)),
      ...peers.map((peer) => `${(peer / own).toFixed(2)}x`),
    ];
    console.log(`| ${title} | ${cells.join(" | ")} |`);
  }
  await pool.query("drop table bench_items");
  await Promise.all([pool.end(), redis.close()]);
}

/** The calls of `binding_calls.py`, with the same names, arguments and data. */
async function defineCalls(client: Client, directory: string): Promise<Record<string, TimedCall>> {
  const [history, scratch] = [client.session("history"), client.session("scratch")];
  const [pair, ids] = [createItems(0, 2), Array.from({ length: 100 }, (_, index) => `m${index}`)];
  const [transcriptPath, archivePath] = [join(directory, "lines"), join(directory, "node")];
  const cursor = await history.append(createItems(0, 500), { row: { title: "x" } });
  await history.setProjection("summary", cursor, "x");
  await Promise.all(ids.map((id) => client.remember(`fact ${id}`, { id })));
  await Promise.all(ids.map((id) => client.session(`listed ${id}`).append(pair)));
  await client.session("exported", { owner: "exported" }).append(pair);
  const appendPair = (): Promise<unknown> => scratch.append(pair);
  const resetScratch = (): Promise<unknown> => scratch.erase().then(appendPair);
  const rememberOne = (): Promise<unknown> => client.remember("x", { id: "n", owner: "erased" });
  const restored = client.tenant("node restored");
  const follower = client
    .session("followed")
    .follow({ after: await client.session("followed").cursor() });
  return {
    append: [appendPair],
    cursor: [() => history.cursor()],
    "tail of 50": [() => history.tail()],
    "tail of 500": [() => history.tail({ limit: 500 })],
    "items of 500": [() => history.items()],
    "window of 8,000 tokens": [() => history.window({ maxTokens: 8000 })],
    "page of 100": [() => history.page({ limit: 100 })],
    "append and follow": [
      () => Promise.all([follower.next(), client.session("followed").append(pair.slice(1))]),
    ],
    pop: [() => scratch.pop(), appendPair],
    clear: [() => scratch.clear(), appendPair],
    truncate: [(at) => scratch.truncate(at), () => appendPair().finally(appendPair)],
    replace: [(upto) => scratch.replace(upto, pair), resetScratch],
    fork: [() => scratch.fork("forked"), () => client.session("forked").erase()],
    set_owner: [() => scratch.setOwner("owner"), resetScratch],
    erase: [() => scratch.erase(), appendPair],
    "import_file of 50": [() => scratch.importFile(transcriptPath), () => scratch.erase()],
    projection: [() => history.projection("summary")],
    set_projection: [() => history.setProjection("summary", cursor, "x")],
    row: [() => history.row()],
    set_row: [() => scratch.setRow({ title: "x" })],
    "sessions of 100": [() => client.sessions()],
    list_tenants: [() => client.listTenants()],
    erase_owner: [() => client.eraseOwner("erased"), rememberOne],
    erase_idle_sessions: [() => client.eraseIdleSessions(86_400)],
    export_owner: [() => client.exportOwner("exported", archivePath)],
    import_archive: [
      () => restored.importArchive(archivePath),
      () => restored.eraseOwner("exported"),
    ],
    erase_tenant: [() => client.eraseTenant("node restored"), () => restored.remember("x")],
    remember: [rememberOne],
    recall: [() => client.recall("m0")],
    "recall_many of 100": [() => client.recallMany(ids)],
    "remember_many of 10": [
      () => client.rememberMany(ids.slice(0, 10).map((id) => ({ id, content: "fact" }))),
    ],
    renew_memories: [() => client.renewMemories(["m0"])],
    list_memory_prefixes: [() => client.listMemoryPrefixes("1")],
    update: [() => client.update("m1", { importance: 0.6 })],
    forget: [() => client.forget("n"), rememberOne],
    "memories of 100": [() => client.memories()],
    search_memories: [() => client.searchMemories("fact")],
    consolidate: [() => client.consolidate(["n"], "x", { id: "o" }), rememberOne],
    archive: [() => client.archive()],
    warm: [() => client.warm()],
    calculate_ttl: [() => client.calculateTtl()],
    extend_ttl: [() => client.extendTtl("m0")],
    "get_or_load, a hit": [() => client.getOrLoad("hit", () => "x", { ttl: 60 })],
    "get_or_load, a miss": [
      () => client.getOrLoad("miss", () => "x", { ttl: 60 }),
      () => client.invalidate("miss"),
    ],
    invalidate: [() => client.invalidate("miss")],
    health: [() => client.health()],
    stats: [() => client.stats()],
    render_metrics: [() => client.renderMetrics()],
  };
}

async function compareCalls(client: Client): Promise<void> {
  const directory = mkdtempSync(join(tmpdir(), "agemem-bench-"));
  writeFileSync(join(directory, "lines"), LINES.slice(0, 50).join("\n"));
  const script = join(import.meta.dirname, "binding_calls.py");
  const python = spawn("python3", [script, directory], { stdio: ["pipe", "pipe", "inherit"] });
  const replies = createInterface({ input: python.stdout })[Symbol.asyncIterator]();
  const calls = await defineCalls(client.tenant("node"), directory);
  console.log("\n| Call | Node, ms | Python asyncio, ms | As fast as Python |\n|---|---|---|---|");
  for (const [name, [run, prepare]] of Object.entries(calls)) {
    const [nodeTimes, pythonTimes]: [number[], number[]] = [[], []];
    for (let round = 0; round < CALL_ROUND_COUNT; round++) {
      python.stdin.write(`${JSON.stringify([name, CALLS_PER_ROUND])}\n`);
      pythonTimes.push(...(JSON.parse((await replies.next()).value as string) as number[]));
      for (let index = 0; index < CALLS_PER_ROUND; index++) {
        const prepared = (await prepare?.()) as never;
        const startedAt = performance.now();
        await run(prepared);
        nodeTimes.push(performance.now() - startedAt);
      }
    }
    const [own, peer] = [getPercentile(nodeTimes, 0.5), getPercentile(pythonTimes, 0.5)];
    console.log(
      `| ${name} | ${own.toFixed(3)} | ${peer.toFixed(3)} | ${(peer / own).toFixed(2)}x |`,
    );
  }
  python.stdin.end();
  await once(python, "exit");
  rmSync(directory, { recursive: true });
}

const suites = process.argv.length > 2 ? process.argv.slice(2) : ["turns", "calls"];
await using client = new Client();
if (suites.includes("turns")) {
  await compareTurns(client);
}
if (suites.includes("calls")) {
  await compareCalls(client);
}

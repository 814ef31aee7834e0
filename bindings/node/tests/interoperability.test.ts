// These tests need the Python package for `python3`, and the command `agemem` on the PATH.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";

import { Client, Entry, Session } from "agemem";
import { AgememSessionStore } from "agemem/claude-agent-sdk";

import { createClient, runProgram } from "./support.ts";

/** Runs `source` with a blocking `client` of `tenant`, and parses what it prints. */
async function runPython(tenant: string, source: string, input = ""): Promise<unknown> {
  const setup = `import asyncio, json, sys, agemem
client = agemem.Client(redis_timeout=10, statement_timeout=60).tenant("${tenant}")`;
  return JSON.parse(await runProgram("python3", ["-c", `${setup}\n${source}`], { input }));
}

test("Node and Python encode values to the same bytes", async (t) => {
  const tenant = randomUUID();
  const session = createClient(t, {}, tenant).session("s");
  const values = [
    {
      role: "user",
      content: [{ type: "text", text: 'é 語 😀 "q" \\ / \n\t\0\x1f\x7f\u2028 \ud800' }],
    },
    { zebra: null, alpha: [true, false, [], {}] },
    [0, -1, 2 ** 53 - 1, 0.1, -2.5, 1 / 3, 0.0001, 0.00001, -1.5e-7, 5e-324, 1e21, 1.5e300],
  ];
  const cursor = await session.append([...values, new Entry(Buffer.of(255), { binary: true })]);
  const source = `session = client.session("s")
values, cursor = json.load(sys.stdin)
assert session.items() == [*values, b"\\xff"] and session.cursor() == cursor
print(session.append([*values, agemem.Entry(b"\\xff", binary=True)], expected=cursor))`;
  const pythonCursor = await runPython(
    tenant,
    source,
    JSON.stringify([values, JSON.stringify(cursor)]),
  );
  const tail = await session.tail();
  assert.deepEqual(tail.cursor, pythonCursor);
  assert.deepEqual(tail.entries.slice(4).map(String), tail.entries.slice(0, 4).map(String));
  assert.deepEqual(tail.entries.slice(4), tail.entries.slice(0, 4));
});

test("Node reads the bytes that Python nested in an entry as Buffers", async (t) => {
  const tenant = randomUUID();
  const entry = `{"image": [b"\\xff\\xfe"], "other": {"__agemem_bytes__": "AA=="}}`;
  await runPython(tenant, `print(client.session("s").append([${entry}]))`);
  const session = createClient(t, {}, tenant).session("s");
  const expected = { image: [Buffer.of(255, 254)], other: { __agemem_bytes__: "AA==" } };
  assert.deepEqual([await session.items(), await session.items()], [[expected], [expected]]);
  assert.deepEqual((await session.page()).entries[0]?.item, expected);
});

test("Node and the command share a session byte for byte", async (t) => {
  const [tenant, id] = [randomUUID(), "@{odd id} é"];
  const session = createClient(t, {}, tenant).session(id);
  const lines = ['{"zebra":1, "alpha":2}', '["\\ud800\\u0000😀",123456789012345678901234567890]'];
  await session.append(lines);
  await runProgram("agemem", ["append", id, "--tenant", tenant], { input: lines.join("\n") });
  assert.deepEqual((await session.tail()).entries.map(String), [...lines, ...lines]);
  const exported = await runProgram("agemem", ["export", id, "--tenant", tenant]);
  assert.equal(exported, `${[...lines, ...lines].join("\n")}\n`);
});

test("every call of the Python client exists in camelCase", async () => {
  const source = `print(json.dumps([
    [name for name in dir(cls) if not name.startswith("_")]
    for cls in (agemem.AsyncClient, agemem.AsyncSession)
]))`;
  const [clientNames, sessionNames] = (await runPython("t", source)) as [string[], string[]];
  const listMissing = (names: string[], ...holders: object[]): string[] =>
    names
      .map((name) => name.replace(/_(.)/g, (_, initial: string) => initial.toUpperCase()))
      .filter((name) => !holders.some((holder) => name in holder));
  assert.ok(clientNames.length > 20 && sessionNames.length > 15);
  // `from_client` converts between Python's blocking and asyncio clients.
  assert.deepEqual(listMissing(clientNames, Client.prototype, Client), ["fromClient"]);
  assert.deepEqual(listMissing(sessionNames, Session.prototype), []);
});

test("the Claude stores of Node and Python read and continue each other's sessions", async (t) => {
  const tenant = randomUUID();
  const store = new AgememSessionStore(createClient(t, {}, tenant));
  const key = { projectKey: "a/b%2F", sessionId: "c/d%2F" };
  const first = { type: "user", uuid: "1", message: { content: "é" } };
  await store.append(key, [first, { type: "custom-title", customTitle: "from Node" }]);
  await store.append({ ...key, subpath: "subagents/x" }, [first]);
  const source = `from agemem.claude_agent_sdk import AgememSessionStore
async def continue_session():
    store, key = AgememSessionStore(client), {"project_key": "a/b%2F", "session_id": "c/d%2F"}
    [summary] = await store.list_session_summaries(key["project_key"])
    first, _ = await store.load(key)
    await store.append(key, [first, {"type": "custom-title", "customTitle": "from Python"}])
    return [summary["session_id"], summary["data"]["custom_title"], await store.list_subkeys(key)]
print(json.dumps(asyncio.run(continue_session())))`;
  assert.deepEqual(await runPython(tenant, source), [key.sessionId, "from Node", ["subagents/x"]]);
  assert.equal((await store.getSession(key).cursor()).seq, 3);
  const [summary] = await store.listSessionSummaries(key.projectKey);
  assert.deepEqual(
    [summary?.sessionId, summary?.data["customTitle"]],
    [key.sessionId, "from Python"],
  );
});

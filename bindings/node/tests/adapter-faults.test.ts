// The adapters against their frameworks' own stores, with a fault injected at every call.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test, type TestContext } from "node:test";

import { InMemorySessionStore } from "@anthropic-ai/claude-agent-sdk";
import {
  Agent,
  type AgentInputItem,
  OpenAIResponsesCompactionSession,
  Runner,
  RunState,
  tool,
} from "@openai/agents";
import { assistantMessage, functionCall, ScriptedModel } from "@openai/agents/testing";
import { Session } from "agemem";
import { AgememSessionStore } from "agemem/claude-agent-sdk";
import { AgememSession } from "agemem/openai-agents";
import { z } from "zod";

import { bypassTypes, createClient } from "./support.ts";

type Method = (...parameters: unknown[]) => Promise<unknown>;

const runner = new Runner({ tracingDisabled: true });
const SUMMARY = { type: "compaction" as const, id: "c", encrypted_content: "x" };
const METHOD_NAMES = ["append", "items", "itemsWithCursor", "snapshot", "modify", "replace"];

let randomState = 1;

function drawBelow(limit: number): number {
  return (randomState = (randomState * 48_271) % 2_147_483_647) % limit;
}

/** A function that returns one of two workers, of which one has no local cache. */
function createWorkers(t: TestContext) {
  const tenant = randomUUID();
  const clients = [
    createClient(t, {}, tenant),
    createClient(t, { localCacheBytes: 0 }, tenant),
  ] as const;
  return () => clients[drawBelow(2) as 0 | 1];
}

function createTurns(first: number, count: number): AgentInputItem[] {
  return Array.from({ length: count }, (_, index) => [
    { role: "user" as const, content: `question ${first + index}` },
    assistantMessage(`answer ${first + index}`),
  ]).flat();
}

/** Makes a call fail before or after its effect, and returns whether `operation` has reached it. */
async function runWithFault(t: TestContext, callIndex: number, operation: () => Promise<unknown>) {
  const [methods, fault] = [
    Session.prototype as unknown as Record<string, Method>,
    new Error("injected"),
  ];
  let callCount = 0;
  for (const name of METHOD_NAMES) {
    const method = methods[name] as Method;
    t.mock.method(methods, name, async function (this: unknown, ...parameters: unknown[]) {
      const isFailing = callCount++ === callIndex;
      const result = isFailing && drawBelow(2) ? null : await method.apply(this, parameters);
      return isFailing ? Promise.reject(fault) : result;
    });
  }
  await operation().catch((error: unknown) => assert.equal(error, fault));
  t.mock.restoreAll();
  return callCount > callIndex;
}

test("the Claude store equals InMemorySessionStore when a uuid is rewritten", async (t) => {
  const [drawClient, reference] = [createWorkers(t), new InMemorySessionStore()];
  const [key, versions] = [{ projectKey: "p", sessionId: "s" }, [0, 0, 0]];
  for (let step = 0; step < 30; step++) {
    const index = drawBelow(3);
    versions[index] = ((versions[index] ?? 0) + 1 + drawBelow(2)) % 3;
    const entries = [
      { type: "user", uuid: `${index}`, customTitle: `${index} ${versions[index]}` },
    ];
    await reference.append(key, entries);
    const append = () => new AgememSessionStore(drawClient()).append(key, entries);
    for (let callIndex = 0; await runWithFault(t, callIndex, append); callIndex++);
    const store = new AgememSessionStore(drawClient());
    assert.deepEqual(await store.load(key), await reference.load(key));
    const [actual, expected] = await Promise.all(
      [store, reference].map((target) => target.listSessionSummaries("p")),
    );
    assert.deepEqual(actual?.[0]?.data, expected?.[0]?.data);
  }
});

for (const budget of [{}, { maxEntries: 6 }]) {
  test(`compaction with ${JSON.stringify(budget)} deletes only what the model received`, async (t) => {
    const [drawClient, added, received] = [
      createWorkers(t),
      new Array<string>(),
      new Array<string>(),
    ];
    const addTurns = async (count: number) => {
      await new AgememSession("s", drawClient()).addItems(createTurns(added.length, count));
      added.push(
        ...Array.from({ length: count }, (_, index) => `"question ${added.length + index}"`),
      );
    };
    const receiveInput = async (input: unknown) => {
      received.push(JSON.stringify(input));
      // Another worker appends during the request.
      await client.writeSessions([["s", { entries: createTurns(added.length, 1) }]]);
      added.push(`"question ${added.length}"`);
    };
    const compact = ({ input }: { input: unknown }) =>
      receiveInput(input).then(() => ({ output: [SUMMARY] }));
    const client = drawClient();
    const compaction = {
      client: bypassTypes({ responses: { compact } }),
      shouldTriggerCompaction: () => false,
    };
    for (let step = 0; step < 28; step++) {
      await addTurns(1 + drawBelow(8));
      const session = new AgememSession("s", drawClient(), { ...budget, compaction });
      const model = new ScriptedModel([[SUMMARY, assistantMessage("after")]]);
      const getResponse = model.getResponse.bind(model);
      model.getResponse = (request) => receiveInput(request.input).then(() => getResponse(request));
      const operation = () =>
        step % 2
          ? session.runCompaction({ force: true })
          : runner.run(new Agent({ name: "a", model }), "next", { session });
      const hasFailed = await runWithFault(t, step % 7, operation);
      const history = JSON.stringify(await client.session("s").items());
      assert.deepEqual(
        added.filter((text) => ![history, ...received].some((source) => source.includes(text))),
        [],
      );
      assert.ok(hasFailed || history.includes('"compaction"'));
    }
  });
}

test("automatic compaction of a window runs, and the SDK's wrapper is refused", async (t) => {
  const client = bypassTypes({
    responses: { compact: () => Promise.resolve({ output: [SUMMARY] }) },
  });
  const session = new AgememSession("s", createClient(t), {
    maxEntries: 48,
    compaction: { client, compactionMode: "input" },
  });
  await session.addItems(createTurns(0, 50));
  const wrapper = new OpenAIResponsesCompactionSession({ underlyingSession: session, client });
  await assert.rejects(wrapper.runCompaction({ force: true }), /as `compaction`/);
  assert.equal((await session.session.cursor()).seq, 100);

  await runner.run(
    new Agent({ name: "a", model: new ScriptedModel([[assistantMessage("a")]]) }),
    "next",
    { session },
  );
  const history = await session.session.items();
  assert.deepEqual(
    [history.at(-1)?.type, history.length > 50, history.length < 100],
    ["compaction", true, true],
  );
  await session.getItems();
  await session.clearSession();
  assert.deepEqual(await session.getItems(), []);
});

test("an approved run under a window resumes after the reply to its append is lost", async (t) => {
  const client = createClient(t);
  const tools = [
    tool({
      name: "act",
      description: "Acts",
      parameters: z.object({}),
      needsApproval: true,
      execute: () => "done",
    }),
  ];
  for (let turnCount = 1; turnCount <= 20; turnCount++) {
    const openSession = () => new AgememSession(`${turnCount}`, client, { maxEntries: 8 });
    await openSession().addItems(createTurns(0, turnCount));
    const model = new ScriptedModel([
      [functionCall("act", {}, { callId: "c" })],
      [assistantMessage("final")],
    ]);
    const agent = new Agent({ name: "a", model, tools });
    const { state, interruptions } = await runner.run(agent, "go", { session: openSession() });
    interruptions.forEach((interruption) => state.approve(interruption));
    const session = openSession();
    session.addItemsWithCompactionOwnership = session.addItems = (items) =>
      openSession()
        .addItems(items)
        .then(() => Promise.reject(new Error("lost")));
    await assert.rejects(runner.run(agent, state, { session }), /lost/);
    const result = await runner.run(agent, await RunState.fromString(agent, state.toString()), {
      session: openSession(),
    });
    assert.deepEqual(
      [result.finalOutput, (await session.session.cursor()).seq],
      ["final", 2 * turnCount + 4],
    );
  }
});

test("a compaction item removes only the items that the model received", async (t) => {
  for (const budget of [{}, { maxEntries: 10 }]) {
    const session = new AgememSession("s", createClient(t), budget);
    const agent = new Agent({
      name: "a",
      model: new ScriptedModel(
        [0, 1].map((n) => [{ ...SUMMARY, encrypted_content: `${n}` }, assistantMessage("new")]),
      ),
    });
    const sessionInputCallback = (history: AgentInputItem[], added: AgentInputItem[]) => [
      ...history.slice(-2),
      ...added,
    ];
    await session.addItems(createTurns(0, 8));
    await runner.run(agent, "next", { session, sessionInputCallback });
    const history = await session.session.items();
    assert.deepEqual(history.slice(0, -2), JSON.parse(JSON.stringify(createTurns(0, 7))));
    await session.addItems(createTurns(100, 20));
    await runner.run(agent, "next", { session, sessionInputCallback });
    await session.addItems(createTurns(200, 20));
    const summaries = (await session.getItems()).filter(({ type }) => type === "compaction");
    assert.equal(summaries.length, "maxEntries" in budget ? 1 : 2);
  }
});

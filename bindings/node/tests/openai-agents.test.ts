import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";

import { Agent, type AgentInputItem, MemorySession, Runner, tool, UserError } from "@openai/agents";
import type { SessionHistoryTransactionArgs } from "@openai/agents";
import { assistantMessage, functionCall, ScriptedModel } from "@openai/agents/testing";
import { AgememSession } from "agemem/openai-agents";
import { z } from "zod";

import { createClient, TIMEOUTS } from "./support.ts";

const runner = new Runner({ tracingDisabled: true });
const lookupTool = tool({
  name: "look_up",
  description: "Looks a word up",
  parameters: z.object({}),
  execute: () => "found",
});

function createMessage(content: string): AgentInputItem {
  return { role: "user", content };
}

/** A model that calls the tool once in each turn, and then answers. */
function createModel(turnCount: number): ScriptedModel {
  const turns = Array.from({ length: turnCount }, (_, turn) => [
    [functionCall("look_up", {}, { callId: `call ${turn}` })],
    [assistantMessage(`answer ${turn}`)],
  ]);
  return new ScriptedModel(turns.flat());
}

function toStoredForm(value: unknown): unknown {
  return JSON.parse(JSON.stringify(value));
}

test("the runner stores and sends the same items as with MemorySession", async () => {
  const [options, memorySession] = [{ ...TIMEOUTS, tenant: randomUUID() }, new MemorySession()];
  const results = [];
  for (const openSession of [() => memorySession, () => AgememSession.fromUrl("s", options)]) {
    const model = createModel(3);
    const agent = new Agent({ name: "agent", model, tools: [lookupTool] });
    for (let turn = 0; turn < 3; turn++) {
      await runner.run(agent, `question ${turn}`, { session: openSession() });
    }
    const session = openSession();
    const reads = [
      await session.getItems(2),
      await session.getItems(0),
      await session.getItems(-1),
    ];
    const popped = [await session.popItem(), await session.getItems()];
    await session.clearSession();
    const cleared = [await session.popItem(), await session.getItems()];
    results.push(toStoredForm([model.lastCall?.request.input, reads, popped, cleared]));
  }
  assert.deepEqual(results[1], results[0]);
});

test("the model gets a window that starts with a user message and has no orphan", async (t) => {
  const [client, model] = [createClient(t), createModel(10)];
  const agent = new Agent({ name: "agent", model, tools: [lookupTool] });
  for (let turn = 0; turn < 10; turn++) {
    const session = new AgememSession("s", client, { maxTokens: 100, countTokens: () => 10 });
    await runner.run(agent, `question ${turn}`, { session });
  }
  for (const { request } of model.calls) {
    const input = request.input as AgentInputItem[];
    const listCallIds = (type: string): unknown[] =>
      input.flatMap((item) => (item.type === type && "callId" in item ? item.callId : []));
    assert.ok(input.length <= 13);
    assert.partialDeepStrictEqual(input[0], { role: "user" });
    assert.deepEqual(listCallIds("function_call_result"), listCallIds("function_call"));
  }
  assert.ok((model.lastCall?.request.input.length ?? 0) > 3);
  assert.equal((await new AgememSession("s", client).getItems()).length, 40);
});

test("the runner persists blocked output through a transaction", async (t) => {
  const session = new AgememSession("s", createClient(t));
  const applyTransaction = t.mock.method(session, "applyHistoryTransaction");
  const histories = [];
  for (const target of [new MemorySession(), session]) {
    const execute = () => Promise.resolve({ tripwireTriggered: true, outputInfo: null });
    const outputGuardrails = [{ name: "block", execute }];
    const agent = new Agent({
      name: "agent",
      model: createModel(1),
      tools: [lookupTool],
      outputGuardrails,
    });
    await assert.rejects(runner.run(agent, "question", { session: target }), /guardrail/i);
    histories.push(toStoredForm(await target.getItems()));
  }
  assert.equal(applyTransaction.mock.callCount(), 1);
  assert.deepEqual(histories[1], histories[0]);
});

test("the runner replaces the history at a compaction item", async (t) => {
  const session = new AgememSession("s", createClient(t));
  const clearSession = t.mock.method(session, "clearSession");
  await session.addItems([createMessage("old")]);
  const model = new ScriptedModel([
    [{ type: "compaction", encrypted_content: "x" }, assistantMessage("a")],
  ]);
  await runner.run(new Agent({ name: "agent", model }), "question", { session });
  assert.deepEqual(
    (await session.getItems()).map((item) => item.type),
    ["compaction", "message"],
  );
  assert.equal(clearSession.mock.callCount(), 0);
});

test("seeded random transactions have the results of MemorySession", async (t) => {
  const [session, reference] = [new AgememSession("s", createClient(t)), new MemorySession()];
  let state = 1;
  const drawBelow = (limit: number): number => (state = (state * 48_271) % 2_147_483_647) % limit;
  const drawItems = (): AgentInputItem[] =>
    Array.from({ length: drawBelow(3) }, () => createMessage(`${drawBelow(2)}`));
  const drawn: SessionHistoryTransactionArgs[] = [];
  const outcomes = new Set<string>();
  for (let step = 0; step < 200; step++) {
    const transaction = drawBelow(3)
      ? ({ type: "replace_suffix", expectedSuffix: drawItems(), replacement: drawItems() } as const)
      : ({ type: "append_items", items: drawItems() } as const);
    const args = drawn[drawBelow(200)] ?? { operationId: `${drawBelow(40)}`, transaction };
    drawn.push(args);
    const kind = drawBelow(40);
    const [expected, actual] = await Promise.all(
      [reference, session].map(async (target) => {
        await (kind === 0 ? target.clearSession() : kind < 8 ? target.popItem() : undefined);
        const failure = await target.applyHistoryTransaction(args).catch((error: unknown) => error);
        assert.ok(failure === undefined || failure instanceof UserError, failure as Error);
        return { isRejected: failure !== undefined, items: await target.getItems() };
      }),
    );
    assert.deepEqual(actual, expected, `step ${step}`);
    outcomes.add(`${args.transaction.type} ${actual?.isRejected}`);
  }
  assert.equal(outcomes.size, 4);
});

test("a transaction applies once under concurrency", async (t) => {
  const client = createClient(t);
  const [session, item] = [new AgememSession("s", client), createMessage("same")];
  await session.addItems([item, item, item]);
  const transaction = { type: "replace_suffix" as const, expectedSuffix: [item], replacement: [] };
  const apply = () =>
    new AgememSession("s", client).applyHistoryTransaction({ operationId: "o", transaction });
  await Promise.all(Array.from({ length: 5 }, apply));
  assert.deepEqual(await session.getItems(), [item, item]);
});

test("applyHistoryMutations matches MemorySession and keeps the other entries' ids", async (t) => {
  const [session, reference] = [new AgememSession("s", createClient(t)), new MemorySession()];
  const call = functionCall("look_up", {}, { callId: "c" });
  const replacement = { ...call, arguments: '{"word":"x"}' };
  const items = [call, createMessage("between"), call, createMessage("after")];
  await Promise.all([session.addItems(items), reference.addItems(items)]);
  const lastId = (await session.session.cursor()).entryId;
  for (const target of [session, reference]) {
    await target.applyHistoryMutations({
      mutations: [{ type: "replace_function_call", callId: "c", replacement }],
    });
  }
  assert.deepEqual(await session.getItems(), toStoredForm(await reference.getItems()));
  assert.equal((await session.session.cursor()).entryId, lastId);
});

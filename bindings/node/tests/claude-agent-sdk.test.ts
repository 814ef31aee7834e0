import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { describe, test } from "node:test";

import * as sdk from "@anthropic-ai/claude-agent-sdk";
import { runSessionStoreConformance } from "@anthropic-ai/claude-agent-sdk/testing";
import { InvalidError, OwnerMismatchError } from "agemem";
import { AgememSessionStore } from "agemem/claude-agent-sdk";

import { createClient, createDirectory, TIMEOUTS } from "./support.ts";

const KEY = { projectKey: "project", sessionId: "session" };

function createTitle(customTitle: string): sdk.SessionStoreEntry {
  return { type: "custom-title", uuid: customTitle, customTitle };
}

describe("the SDK's conformance suite", () => {
  const createStore = () => AgememSessionStore.fromUrl({ ...TIMEOUTS, tenant: randomUUID() });
  runSessionStoreConformance(createStore, { test });
});

test("a repeated entry is stored once, and a changed one again", async (t) => {
  const store = new AgememSessionStore(createClient(t));
  const [first, second, marker] = [createTitle("first"), createTitle("second"), { type: "tag" }];
  await store.append(KEY, [first, first, second, marker]);
  await store.append(KEY, [first, marker]);
  assert.deepEqual(await store.load(KEY), [first, second, marker, marker]);
  assert.equal((await store.listSessionSummaries("project"))[0]?.data["customTitle"], "second");
  await store.append(KEY, [{ ...first, edited: true }]);
  assert.deepEqual((await store.load(KEY))?.at(-1), { ...first, edited: true });
});

test("concurrent appends keep their call order and a matching summary", async (t) => {
  const store = new AgememSessionStore(createClient(t));
  const entries = Array.from({ length: 20 }, (_, index) => createTitle(`title ${index}`));
  await Promise.all(entries.map((entry) => store.append(KEY, [entry])));
  assert.deepEqual(await store.load(KEY), entries);
  const [{ mtime } = { mtime: NaN }] = await store.listSessions("project");
  const expected = sdk.foldSessionSummary(undefined, KEY, entries, { mtime });
  assert.deepEqual(await store.listSessionSummaries("project"), [expected]);
});

test("two clients that append in turn keep the summary current", async (t) => {
  const tenant = randomUUID();
  const stores = [0, 1].map(() => new AgememSessionStore(createClient(t, {}, tenant)));
  const entries = [
    createTitle("title"),
    { type: "tag", tag: "a" },
    { type: "ai-title", aiTitle: "b" },
  ];
  for (const [index, entry] of entries.entries()) {
    await stores[index % 2]?.append(KEY, [entry]);
  }
  const [summary] = (await stores[1]?.listSessionSummaries("project")) ?? [];
  assert.deepEqual(summary?.data, sdk.foldSessionSummary(undefined, KEY, entries).data);
});

test("keys with slashes do not collide, and subkeys alone list no session", async (t) => {
  const store = new AgememSessionStore(createClient(t));
  await store.append({ projectKey: "a", sessionId: "b", subpath: "c" }, [createTitle("sub")]);
  assert.equal(await store.load({ projectKey: "a", sessionId: "b/c" }), null);
  assert.equal(await store.load({ projectKey: "a/b", sessionId: "c" }), null);
  assert.deepEqual(await store.listSessions("a"), []);
  await assert.rejects(store.load({ ...KEY, subpath: "" }), InvalidError);
});

test("an owner's store is isolated, and is erased with the owner", async (t) => {
  const client = createClient(t);
  const [ada, bob] = [{ owner: "ada" }, { owner: "bob" }];
  const [store, otherStore] = [
    new AgememSessionStore(client, ada),
    new AgememSessionStore(client, bob),
  ];
  await store.append(KEY, [createTitle("main")]);
  await store.append({ ...KEY, subpath: "sub" }, [createTitle("sub")]);
  await assert.rejects(otherStore.append(KEY, [createTitle("x")]), OwnerMismatchError);
  assert.deepEqual(await otherStore.listSessions("project"), []);
  assert.equal((await client.eraseOwner("ada")).sessions, 2);
});

test("the SDK's session functions work on the store", async (t) => {
  const [sessionStore, dir] = [new AgememSessionStore(createClient(t)), createDirectory(t)];
  const [sessionId, options] = [randomUUID(), { dir, sessionStore }];
  const message = { role: "user", content: "Hello" };
  const entry = { type: "user", uuid: randomUUID(), parentUuid: null, sessionId, message };
  await sessionStore.append({ projectKey: dir.replace(/[^a-zA-Z0-9]/g, "-"), sessionId }, [entry]);
  await sdk.renameSession(sessionId, "Renamed", options);
  assert.partialDeepStrictEqual(await sdk.listSessions(options), [
    { sessionId, summary: "Renamed" },
  ]);
  assert.partialDeepStrictEqual(await sdk.getSessionMessages(sessionId, options), [{ message }]);
  await sdk.deleteSession(sessionId, options);
  assert.deepEqual(await sdk.listSessions(options), []);
});

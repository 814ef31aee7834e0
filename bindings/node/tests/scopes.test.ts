import assert from "node:assert/strict";
import { test } from "node:test";

import { Client, OwnerMismatchError } from "agemem";
import { AgememSessionStore } from "agemem/claude-agent-sdk";
import { AgememSession } from "agemem/openai-agents";

import { bypassTypes, createClient, runProgram } from "./support.ts";

test("an owner or tenant of undefined or null is a TypeError", async (t) => {
  const client = createClient(t);
  for (const name of [undefined, null].map(bypassTypes)) {
    const options = { owner: name };
    const calls = [
      () => client.withOwner(name),
      () => client.tenant(name),
      () => Client.fromUrl({ tenant: name }),
      () => client.session("s", options),
      () => client.sessions(options),
      () => client.iterateSessions(options).next(),
      () => client.memories(options),
      () => client.iterateMemories(options).next(),
      () => client.searchMemories("text", options),
      () => client.listMemoryPrefixes("/", options),
      () => client.remember("text", options),
      () => client.rememberMany([{ content: "text", ...options }]),
      () => client.recall("m", options),
      () => client.forget("m", options),
      () => client.eraseOwner(name),
      () => new AgememSession("s", client, options),
      () => AgememSession.fromUrl("s", options),
      () => AgememSession.fromUrl("s", { tenant: name }),
      () => new AgememSessionStore(client, options),
      () => AgememSessionStore.fromUrl(options),
    ];
    for (const call of calls) {
      await assert.rejects(Promise.try<unknown, []>(call), TypeError, call.toString());
    }
  }
});

test("a scope that is a getter applies, and one that is a promise is a TypeError", async (t) => {
  const client = createClient(t);
  await client.remember("text", { owner: "ada" });
  class Context {
    get owner() {
      return "bob";
    }
  }
  assert.deepEqual(await Array.fromAsync(client.iterateMemories(new Context())), []);
  await assert.rejects(client.memories(bypassTypes(Promise.resolve({ owner: "bob" }))), TypeError);
});

test("withOwner narrows every call, and setMemoryOwner transfers", async (t) => {
  const client = createClient(t);
  const [ada, bob] = [client.withOwner("ada"), client.withOwner("bob")];
  await ada.remember("text", { id: "m" });
  await ada.session("s").append([1]);
  assert.deepEqual([await bob.memories(), await bob.sessions()], [[], []]);
  await assert.rejects(bob.recall("m"), OwnerMismatchError);
  assert.throws(() => bob.withOwner("ada"), OwnerMismatchError);
  await client.setMemoryOwner("m", "bob");
  assert.equal((await bob.recall("m"))?.content, "text");
});

test("appends that are not awaited are stored in call order", async (t) => {
  const session = createClient(t).session("s");
  const items = Array.from({ length: 200 }, (_, index) => index);
  await Promise.all(items.map((item) => session.append([item])));
  assert.deepEqual(await session.items(), items);
});

test("requiring the Agents SDK adapter loads no module of the SDK", async () => {
  const source = `
    require("node:module").registerHooks({
      resolve(specifier, context, resolveNext) {
        if (specifier.startsWith("@openai/")) console.log(specifier);
        return resolveNext(specifier, context);
      },
    });
    console.log(typeof require("agemem/openai-agents").AgememSession);`;
  const output = await runProgram(process.execPath, ["--input-type=commonjs", "-e", source]);
  assert.equal(output, "function\n");
});

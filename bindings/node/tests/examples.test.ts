import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { type ModelMessage, tool } from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { z } from "zod";

import { sendMessage } from "../../../examples/vercel-ai-chat.ts";
import { createClient, ROOT_DIRECTORY, runModule } from "./support.ts";

test("the Vercel AI chat stores every message and sends valid windows", async (t) => {
  const session = createClient(t).session<ModelMessage>("chat", { owner: "ada" });
  let callCount = 0;
  const model = new MockLanguageModelV4({
    doGenerate: ({ prompt }) => {
      const callsTool = prompt.at(-1)?.role === "user";
      const toolCall = { toolCallId: `call ${callCount++}`, toolName: "lookUp", input: "{}" };
      return Promise.resolve({
        content: [
          callsTool ? { type: "tool-call", ...toolCall } : { type: "text", text: "answer" },
        ],
        finishReason: { unified: callsTool ? "tool-calls" : "stop", raw: undefined },
        usage: {
          inputTokens: { total: 1, noCache: 1, cacheRead: 0, cacheWrite: 0 },
          outputTokens: { total: 1, text: 1, reasoning: 0 },
        },
        warnings: [],
      });
    },
  });
  const tools = {
    lookUp: tool({ inputSchema: z.object({}), execute: () => "result ".repeat(40) }),
  };
  for (let turn = 0; turn < 12; turn++) {
    const answer = await sendMessage(session, `question ${turn}`, { model, tools, maxTokens: 300 });
    assert.equal(answer, "answer");
  }
  assert.equal((await session.items()).length, 48);
  const prompts = model.doGenerateCalls.map(({ prompt }) =>
    prompt.map(({ role }) => role).join(" "),
  );
  for (const prompt of prompts) {
    assert.match(prompt, /^(user assistant tool assistant ){0,5}user( assistant tool)?$/);
  }
  assert.ok(prompts.slice(-6).some((prompt) => prompt.includes("tool assistant")));
});

test("the TypeScript in the docs runs", async () => {
  const page = readFileSync(join(ROOT_DIRECTORY, "docs/node.md"), "utf8");
  const blocks = Array.from(page.matchAll(/```ts\n(.*?)```/gs), (match) => match[1]);
  assert.ok(blocks.length > 3);
  assert.match(await runModule(blocks.join("\n")), /Hello/);
});

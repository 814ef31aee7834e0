// A worker of the fault checker: scripts/chaos --worker crates/lab/workers/node_worker.ts
// The protocol is in crates/lab/src/chaos/protocol.rs.

import { createInterface } from "node:readline";

import { Client, type ClientOptions, type Cursor } from "agemem";

interface Request {
  id: number;
  call: string;
  key: string;
  owner?: string;
  new_owner?: string;
  prefix?: string;
  values?: number[];
  row?: number;
  cursor?: string;
  version?: number;
  limit?: number;
  cached?: boolean;
  cancel_after_ms?: number;
}

interface Response {
  id: number;
  ids?: string[];
  values?: number[];
  cursor?: string;
  version?: number;
  existed?: boolean;
  error?: string;
  message?: string;
}

function createValue(value: number): { n: number; padding: string } {
  const remainder = value % 200;
  return { n: value, padding: "x".repeat(remainder === 0 ? 70_000 : remainder <= 8 ? 3000 : 0) };
}

/** 0 if `text` is not exactly the encoding of a value. */
function decodeValue(text: Buffer | string): number {
  const value = Number(/^\{"n":(\d+)/.exec(text.toString())?.[1] ?? 0);
  return JSON.stringify(createValue(value)) === text.toString() ? value : 0;
}

async function callClient(
  unscoped: Client,
  request: Request,
  response: Response,
  signal: AbortSignal | undefined,
): Promise<unknown> {
  const { key, owner, prefix, limit = Infinity } = request;
  const client = owner === undefined ? unscoped : unscoped.withOwner(owner);
  const session = client.session(key);
  const cursor = request.cursor === undefined ? undefined : (JSON.parse(request.cursor) as Cursor);
  const entries = (request.values ?? []).map(createValue);
  const row = request.row === undefined ? undefined : createValue(request.row);
  const level = request.cached ? "cached" : "strict";
  switch (request.call) {
    case "append": {
      const newCursor = await session.append(entries, { expected: cursor, row, signal });
      return (response.cursor = JSON.stringify(newCursor));
    }
    case "tail": {
      const tail = await session.tail({ limit, level: cursor ?? level, signal });
      // The decoded items come from templates, so they are checked against the bytes too.
      response.values = tail.entries.map((body, index) =>
        JSON.stringify(tail.items[index]) === body.toString() ? decodeValue(body) : 0,
      );
      return (response.cursor = JSON.stringify(tail.cursor));
    }
    case "follow":
      response.values = [];
      for await (const entry of limit > 0 ? session.follow({ after: cursor, signal }) : []) {
        if (response.values.push(decodeValue(entry.body)) === limit) {
          break;
        }
      }
      return;
    case "pop": {
      const body = await session.pop({ signal });
      return (response.values = body === null ? [] : [decodeValue(body)]);
    }
    case "clear":
      return await session.clear({ signal });
    case "truncate":
      return await session.truncate(cursor ?? "", { signal });
    case "replace":
      return await session.replace(cursor ?? "", entries, { signal });
    case "erase":
      return (response.existed = await session.erase({ signal }));
    case "set_owner":
      return await session.setOwner(request.new_owner ?? "", { signal });
    case "set_row":
      return await session.setRow(row, { expectedVersion: request.version, signal });
    case "row": {
      const stored = await session.row({ level, signal });
      response.version = stored?.version;
      return (response.values = stored === null ? [] : [decodeValue(stored.json)]);
    }
    case "list_sessions": {
      const infos = await client.sessions({ prefix, signal });
      response.ids = infos.map((info) => info.id);
      return (response.values = infos.flatMap((info) =>
        info.row === null ? [] : [decodeValue(info.row.json)],
      ));
    }
    case "remember":
      return await client.remember(JSON.stringify(entries[0]), { id: key, signal });
    case "update":
      return await client.update(key, { content: JSON.stringify(entries[0]), signal });
    case "recall": {
      const memory = await client.recall(key, { level, signal });
      return (response.values = memory === null ? [] : [decodeValue(memory.content)]);
    }
    case "forget":
      return (response.existed = await client.forget(key, { signal }));
    case "set_memory_owner":
      return await client.setMemoryOwner(key, request.new_owner ?? "", { signal });
    case "list_memories":
    case "search": {
      const memories = await (request.call === "search"
        ? client.searchMemories("padding", { prefix, signal })
        : client.memories({ prefix, signal }));
      response.ids = memories.map((memory) => memory.id);
      return (response.values = memories.map((memory) => decodeValue(memory.content)));
    }
    case "erase_owner": {
      const erased = await unscoped.eraseOwner(owner ?? "", { signal });
      return (response.existed = erased.sessions + erased.memories > 0);
    }
    default:
      throw new TypeError(`unknown call ${request.call}`);
  }
}

async function executeRequest(client: Client, request: Request): Promise<void> {
  const response: Response = { id: request.id };
  const timeout = request.cancel_after_ms;
  const signal = timeout === undefined ? undefined : AbortSignal.timeout(timeout);
  try {
    await callClient(client, request, response, signal);
  } catch (error) {
    response.error = error === signal?.reason ? "AbortError" : (error as Error).name;
    response.message = (error as Error).message;
  }
  console.log(JSON.stringify(response));
}

const options = Object.entries(JSON.parse(process.argv.at(-1) ?? "") as object).map(
  ([name, value]): [string, unknown] => [
    name.replace(/_(.)/g, (_, initial: string) => initial.toUpperCase()),
    value,
  ],
);
const client = new Client(Object.fromEntries(options) as ClientOptions);
// The checker injects the faults that the warnings would report.
process.removeAllListeners("warning");
console.log('{"id":0}');
for await (const line of createInterface({ input: process.stdin })) {
  void executeRequest(client, JSON.parse(line) as Request);
}
process.exit();

import assert from "node:assert/strict";
import { test } from "node:test";

import { ConflictError, Entry, NotFoundError } from "agemem";

import { bypassTypes, createClient } from "./support.ts";

test("entries are read, updated and removed by id", async (t) => {
  const session = createClient(t).session("s");
  await session.append([0, 1, 2, 3].map((index) => new Entry(index, { id: `e${index}` })));
  const stored = await session.getEntry("e1");
  await session.updateEntry("e1", { isApproved: true });
  await session.removeEntries(new Set(["e0"]));
  await session.truncate({ fromId: "e3" }, { entries: [9], row: 1, expectedRowVersion: 0 });
  const { items, row, cursor } = await session.snapshot();
  assert.deepEqual([items, row?.value], [[{ isApproved: true }, 2, 9], 1]);
  assert.partialDeepStrictEqual(await session.getEntry("e1"), {
    seq: 1,
    createdAt: stored?.createdAt,
  });
  await assert.rejects(session.truncate(bypassTypes({ fromId: "e1", entries: [] })), TypeError);
  await assert.rejects(session.updateEntry("e0", 1), NotFoundError);
  await assert.rejects(session.erase({ expectedRowVersion: 0 }), ConflictError);
  assert.ok(await session.erase({ expected: cursor }));
});

test("writeSessions and modify are each one transaction", async (t) => {
  const client = createClient(t);
  const failingWrites = [
    ["a", { entries: [1] }],
    ["b", { row: 1, expectedRowVersion: 7 }],
  ] as const;
  await assert.rejects(client.writeSessions(failingWrites), ConflictError);
  await assert.rejects(
    client.session("c").modify(() => ({ entries: [1], otherWrites: failingWrites })),
    ConflictError,
  );
  assert.deepEqual(await client.sessions(), []);
  await client.session("s").modify(async ({ row }) => {
    await (row ?? client.session("s").setRow(10));
    return { row: Number(row?.value ?? 0) + 1 };
  });
  assert.equal((await client.session("s").row())?.value, 11);
});

test("a checkpoint log stores, lists and prunes nodes", async (t) => {
  const client = createClient(t).withKind("langgraph");
  const log = client.session("langgraph/t").openCheckpointLog();
  const toBlob = (text: string) => ({ serializedType: "json", data: Buffer.from(text) });
  const fields = { namespace: "", body: toBlob("{}"), metadata: toBlob("{}"), writes: [] };
  const versions: [string, number][] = [["files", 1]];
  await log.putCheckpoint({
    ...fields,
    id: "1",
    parentId: null,
    versions,
    values: [["files", ["dict", [toBlob("a")], [[toBlob("line")]]]]],
  });
  await log.putWrites("", "2", [
    { taskId: "t", taskPath: "", index: 0, channel: "c", value: ["snapshot", toBlob("1")] },
  ]);
  await log.putCheckpoint(
    { ...fields, id: "2", parentId: "1", versions, values: [] },
    { omittedChannels: ["files"] },
  );
  const listed = await Array.fromAsync(client.listCheckpoints({ prefix: "langgraph/" }));
  assert.deepEqual(
    listed.map(([sessionId, { id }]) => [sessionId, id]),
    [
      ["langgraph/t", "2"],
      ["langgraph/t", "1"],
    ],
  );
  await log.pruneCheckpoints([]);
  const [latest] = await log.getCheckpoint("");
  assert.deepEqual(latest, {
    ...listed[1]?.[1],
    id: "2",
    writes: [{ taskId: "t", channel: "c", value: ["snapshot", toBlob("1")] }],
  });
  assert.equal((await log.listMetadata()).length, 1);
  await log.importTranscript("", "t", [["m1", toBlob("hi")]]);
  assert.deepEqual((await log.getTranscript("", "t", 1)).entries, [["m1", toBlob("hi")]]);
});

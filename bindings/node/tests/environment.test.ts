import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { test } from "node:test";
import { Worker } from "node:worker_threads";

import { connectPostgres, DATABASE_URL, runModule, TIMEOUTS } from "./support.ts";

test("a missing URL, variable or file fails the first call, and not the module", async () => {
  const source = `
    import { Client } from "agemem";
    import { AgememSession } from "agemem/openai-agents";
    const timeouts = ${JSON.stringify(TIMEOUTS)};
    const sessions = [
      new Client(timeouts),
      Client.fromUrl({ tenant: "acme" }).withOwner("ada"),
      new Client({ session: { storage: { databaseUrl: "\${AGEMEM_UNSET}" } } }),
      new Client({ config: "missing.json5" }),
      new Client({ databaseUrl: "placeholder" }),
    ].map((client) => client.session("${randomUUID()}"));
    AgememSession.fromUrl("s");
    await new Client().close();
    for (const session of sessions) {
      await session.cursor().catch((error) => console.log(error.code, error.message));
    }
    process.env.DATABASE_URL = ${JSON.stringify(DATABASE_URL)};
    console.log((await sessions[0].append([1])).seq);`;
  const causes = ["DATABASE_URL", "DATABASE_URL", "AGEMEM_UNSET", "missing.json5", "postgres://"];
  const lines = causes.map((cause) => `AGEMEM_INVALID .*${cause}.*\n`);
  assert.match(await runModule(source, { DATABASE_URL: "" }), new RegExp(`^${lines.join("")}1\n$`));
});

// As under Bun, the `process.env` of a worker is not the environment of the process.
test("every variable is read from process.env", async (t) => {
  const source = `
    const { parentPort, workerData } = require("node:worker_threads");
    const client = new (require("agemem").Client)(workerData);
    client.ready().then(() => parentPort.on("message", () => client).postMessage("ready"));`;
  const connection = await connectPostgres(t);
  const session = { storage: { databaseUrl: "${WORKER_URL}" } };
  for (const [variable, options] of [
    ["OPENCLAW_DATABASE_URL", {}],
    ["WORKER_URL", { session }],
  ] as const) {
    const env = { [variable]: DATABASE_URL, PGAPPNAME: randomUUID() };
    const worker = new Worker(source, { eval: true, env, workerData: { ...TIMEOUTS, ...options } });
    t.after(() => worker.terminate());
    await once(worker, "message");
    const sql = "select from pg_stat_activity where application_name = $1";
    assert.ok((await connection.query(sql, [env.PGAPPNAME])).rows.length > 0);
  }
});

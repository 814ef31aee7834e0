import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { getEventListeners, once } from "node:events";
import { readFileSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { connect } from "node:net";
import { join } from "node:path";
import { test } from "node:test";
import { TLSSocket } from "node:tls";
import { Worker } from "node:worker_threads";

import { SpanKind, SpanStatusCode, trace } from "@opentelemetry/api";
import { Client, UnavailableError } from "agemem";

import { connectPostgres, createBackendCounter, createClient, createDirectory } from "./support.ts";
import { DATABASE_URL, REDIS_URL, runModule, runProgram, startServer } from "./support.ts";
import { bypassTypes, TIMEOUTS, waitUntil } from "./support.ts";

test("import and require load the same module", async () => {
  const source = `
    const required = [require("agemem"), require("agemem/openai-agents")];
    import("agemem").then(({ Client }) => console.log(Client === required[0].Client));`;
  assert.equal(
    await runProgram(process.execPath, ["--input-type=commonjs", "-e", source]),
    "true\n",
  );
});

test("a process waits for its calls, flushes access counts, and exits without close", async (t) => {
  const tenant = randomUUID();
  const output = await runModule(`
    import { Client } from "agemem";
    const client = new Client(${JSON.stringify(TIMEOUTS)}).tenant("${tenant}");
    client.remember("fact", { id: "m" }).then(() => client.recall("m")).then((memory) => {
      console.log(memory.content);
    });`);
  assert.equal(output, "fact\n");
  assert.equal((await createClient(t, {}, tenant).memories())[0]?.accesses, 1);
});

test("await using closes the connections, and a later call opens them again", async (t) => {
  const [databaseUrl, countBackends] = await createBackendCounter(t);
  const client = new Client({ databaseUrl, ...TIMEOUTS });
  const session = client.session(randomUUID());
  for (const length of [1, 2]) {
    {
      await using _owner = client;
      await session.append([1]);
      assert.equal((await session.tail()).items.length, length);
      await client.tenant("view").close();
      assert.ok((await countBackends()) > 0);
    }
    await waitUntil(async () => (await countBackends()) === 0);
  }
});

test("fromUrl shares one client between equal options", async () => {
  const options = { ...TIMEOUTS, tenant: randomUUID() };
  await Client.fromUrl(options).session("s").append([1]);
  for (let read = 0; read < 2; read++) {
    await using client = Client.fromUrl(options);
    await client.session("s").items();
  }
  assert.equal(Client.fromUrl(TIMEOUTS).stats().tailsFromLocal, 1);
  assert.equal(Client.fromUrl({ ...TIMEOUTS, poolSize: 2 }).stats().tailsFromLocal, 0);
});

test("workers have their own clients, and may be terminated during calls", async (t) => {
  const tenant = randomUUID();
  const source = `
    const { parentPort, workerData } = require("node:worker_threads");
    const { Client } = require("agemem");
    const session = new Client(workerData.options).tenant(workerData.tenant).session("s");
    session.append([{ n: [1] }]).then(async () => {
      parentPort.postMessage(await session.items());
      while (workerData.isBusy) await Promise.all([session.items(), session.follow().next()]);
    });`;
  for (const [index, isBusy] of [false, true, true, false].entries()) {
    const workerData = { options: TIMEOUTS, tenant, isBusy };
    const worker = new Worker(source, { eval: true, workerData });
    const exit = once(worker, "exit");
    const [items] = (await once(worker, "message")) as [unknown[]];
    assert.deepEqual(items, Array.from({ length: index + 1 }).fill({ n: [1] }));
    await (isBusy ? worker.terminate() : exit);
  }
  assert.equal((await createClient(t, {}, tenant).session("s").items()).length, 4);
});

test("aborted appends on a locked session are cancelled within the pool", async (t) => {
  const [databaseUrl, countBackends] = await createBackendCounter(t);
  const [tenant, locker, poolSize] = [randomUUID(), await connectPostgres(t), 4];
  const session = createClient(t, { databaseUrl, poolSize }, tenant).session("s");
  await session.append([0]);
  await locker.query("begin");
  await locker.query("select from agemem.sessions where tenant = $1 for update", [tenant]);
  const countWaiting = (): Promise<number> => countBackends("wait_event_type = 'Lock'");
  for (let round = 0; round < 10; round++) {
    const controller = new AbortController();
    const appends = [1, 2, 3, 4].map((n) => session.append([n], { signal: controller.signal }));
    await waitUntil(async () => (await countWaiting()) > 0);
    assert.ok((await countBackends()) <= poolSize + 1);
    controller.abort(new Error("deadline"));
    await Promise.all(appends.map((append) => assert.rejects(append, /deadline/)));
    await waitUntil(async () => (await countWaiting()) === 0);
  }
  await locker.query("rollback");
  const { signal } = new AbortController();
  await session.append([5], { signal });
  await assert.rejects(session.append([6], { signal: AbortSignal.abort() }), {
    name: "AbortError",
  });
  assert.deepEqual(await session.items(), [0, 5]);
  assert.deepEqual(getEventListeners(signal, "abort"), []);
});

test("the event loop runs while a call waits for a file", async (t) => {
  const path = join(createDirectory(t), "pipe");
  await runProgram("mkfifo", [path]);
  const client = createClient(t);
  // Opening the pipe blocks until this thread opens it too.
  const imported = client
    .session("s")
    .importFile(path)
    .catch(() => undefined);
  assert.equal((await client.session("other").append([1])).seq, 1);
  await writeFile(path, "");
  await imported;
});

test("a frozen Redis gives a warning, and a frozen Postgres an error without the password", async (t) => {
  const redisUrl = (await startServer(t, REDIS_URL, () => undefined)).href;
  const session = createClient(t, { redisUrl, redisTimeout: 0.05 }).session("s");
  const warnings: Error[] = [];
  process.on("warning", (warning) => warnings.push(warning));
  await session.append([1]);
  await waitUntil(async () => (await session.items()).length === 1 && warnings.length > 0);
  assert.equal(warnings[0]?.name, "AgememWarning");

  const url = await startServer(t, DATABASE_URL, (socket) => socket.destroy());
  url.password = "hunter2";
  await assert.rejects(createClient(t, { databaseUrl: url.href }).ready(), (error) => {
    return error instanceof UnavailableError && !error.message.includes("hunter2");
  });
});

test("TLS to Postgres verifies the certificate beside Node's own OpenSSL", async (t) => {
  const directory = createDirectory(t);
  const createCertificate = async (name: string): Promise<string> => {
    const path = join(directory, name);
    const request =
      "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1";
    await runProgram("openssl", [...request.split(" "), "-keyout", `${path}.key`, "-out", path]);
    return path;
  };
  const [trustedPath, otherPath] = [await createCertificate("a"), await createCertificate("b")];
  const credentials = { cert: readFileSync(trustedPath), key: readFileSync(`${trustedPath}.key`) };
  const { hostname, port } = new URL(DATABASE_URL);
  // It answers the SSLRequest message, and passes the decrypted stream to Postgres.
  const url = await startServer(t, DATABASE_URL, (socket) => {
    socket.once("data", () => {
      socket.write("S");
      const secure = new TLSSocket(socket, { isServer: true, ...credentials });
      const upstream = connect(Number(port), hostname).on("error", () => secure.destroy());
      secure.on("error", () => undefined).on("close", () => upstream.destroy());
      secure.pipe(upstream).pipe(secure);
    });
  });
  const openSession = (search: string) =>
    createClient(t, { databaseUrl: Object.assign(url, { search }).href }).session("s");
  for (const search of ["sslmode=require", `sslmode=verify-full&sslrootcert=${trustedPath}`]) {
    assert.equal((await openSession(search).append([{ text: "x".repeat(100_000) }])).seq, 1);
  }
  for (const root of [otherPath, "system"]) {
    await assert.rejects(
      openSession(`sslmode=verify-full&sslrootcert=${root}`).cursor(),
      /certificate/,
    );
  }
});

test("each call has a span without ids once a tracer provider is registered", async (t) => {
  const events: unknown[][] = [];
  const recordEvent = (...event: unknown[]): number => events.push(event);
  const span = { setAttribute: recordEvent, setStatus: recordEvent, end: () => recordEvent("end") };
  const tracer = { startSpan: (...event: unknown[]) => recordEvent(...event) && span };
  trace.setGlobalTracerProvider({ getTracer: () => bypassTypes(tracer) });
  t.after(() => trace.disable());
  const session = createClient(t).session("s");
  await session.append([1]);
  await assert.rejects(session.append(["{"]));
  const attributes = { "db.system.name": "agemem", "db.operation.name": "append" };
  const start = ["agemem.append", { kind: SpanKind.CLIENT, attributes }];
  const failure = [["error.type", "InvalidError"], [{ code: SpanStatusCode.ERROR }]];
  assert.deepEqual(events, [start, ["end"], start, ...failure, ["end"]]);
});

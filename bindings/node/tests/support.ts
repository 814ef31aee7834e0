// The tests run under `agemem-lab with`, which starts both servers and sets their URLs.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { type AddressInfo, createServer, type Socket } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { TestContext } from "node:test";
import { setTimeout } from "node:timers/promises";
import { promisify } from "node:util";

import { Client, type ClientOptions } from "agemem";
import pg from "pg";

export const ROOT_DIRECTORY = join(import.meta.dirname, "../../..");
export const DATABASE_URL = process.env["DATABASE_URL"] ?? assert.fail("DATABASE_URL is not set");
export const REDIS_URL = process.env["REDIS_URL"] ?? assert.fail("REDIS_URL is not set");
/** Timeouts that a loaded machine does not reach. */
export const TIMEOUTS = { redisTimeout: 10, statementTimeout: 60 };

const WAIT_TIMEOUT_MS = 30_000;

/** A client of a new tenant, which is closed after the test. */
export function createClient(
  t: TestContext,
  options: ClientOptions = {},
  tenant: string = randomUUID(),
): Client {
  const client = new Client({ ...TIMEOUTS, ...options });
  t.after(() => client.close());
  return client.tenant(tenant);
}

export function createDirectory(t: TestContext): string {
  const directory = mkdtempSync(join(tmpdir(), "agemem-test-"));
  t.after(() => rmSync(directory, { recursive: true }));
  return directory;
}

export async function connectPostgres(t: TestContext): Promise<pg.Client> {
  const connection = new pg.Client(DATABASE_URL);
  await connection.connect();
  t.after(() => connection.end());
  return connection;
}

/** A database URL whose connections `countBackends` counts, and that function. */
export async function createBackendCounter(
  t: TestContext,
): Promise<[databaseUrl: string, countBackends: (condition?: string) => Promise<number>]> {
  const [url, name, connection] = [new URL(DATABASE_URL), randomUUID(), await connectPostgres(t)];
  url.searchParams.set("application_name", name);
  const countBackends = async (condition = "true"): Promise<number> => {
    const sql = `select from pg_stat_activity where application_name = $1 and ${condition}`;
    return (await connection.query(sql, [name])).rows.length;
  };
  return [url.href, countBackends];
}

/** Starts a TCP server on a free loopback port, and returns `url` with that address. */
export async function startServer(
  t: TestContext,
  url: string,
  handleSocket: (socket: Socket) => void,
): Promise<URL> {
  const sockets: Socket[] = [];
  const server = createServer((socket) => {
    sockets.push(socket.on("error", () => undefined));
    handleSocket(socket);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => {
    server.close();
    sockets.forEach((socket) => socket.destroy());
  });
  const serverUrl = new URL(url);
  serverUrl.host = `127.0.0.1:${(server.address() as AddressInfo).port}`;
  return serverUrl;
}

export async function waitUntil(isSatisfied: () => Promise<boolean> | boolean): Promise<void> {
  const deadline = Date.now() + WAIT_TIMEOUT_MS;
  while (!(await isSatisfied())) {
    assert.ok(Date.now() < deadline, `timed out waiting for ${isSatisfied.toString()}`);
    await setTimeout(10);
  }
}

/** The standard output of a program, which must succeed. */
export async function runProgram(
  program: string,
  programArguments: string[],
  { input = "", env = {} }: { input?: string; env?: Record<string, string> } = {},
): Promise<string> {
  const options = { cwd: ROOT_DIRECTORY, env: { ...process.env, ...env }, timeout: 100_000 };
  const run = promisify(execFile)(program, programArguments, options);
  run.child.stdin?.on("error", () => undefined).end(input);
  return (await run).stdout;
}

/** Runs a TypeScript module in a new process. */
export function runModule(source: string, env?: Record<string, string>): Promise<string> {
  return runProgram(process.execPath, ["--input-type=module-typescript"], { input: source, env });
}

/** Lets a test pass an argument that the types forbid. */
export function bypassTypes(value: unknown): never {
  return value as never;
}

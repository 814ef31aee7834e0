// A client that follows docs/other-languages.md, with nothing but `pg` and `redis`.

import { randomUUID } from "node:crypto";
import { setTimeout } from "node:timers/promises";

import pg from "pg";

export interface Servers {
  query<Row>(sql: string, values: unknown[]): Promise<Row[]>;
  sendCommand(command: string[]): Promise<unknown>;
  redisTimeoutMs: number;
}

interface Purge {
  kind: string;
  tenant: string;
  id: string;
  version: string;
}

const MAX_CACHED_BYTES = 64 << 10;
const PURGE_BATCH_SIZE = 500;
const RETRY_MARGIN_SECONDS = 2;

function escapeName(name: string, reserved: RegExp): string {
  const escapeCharacter = (character: string): string =>
    `%${character.charCodeAt(0).toString(16).toUpperCase().padStart(2, "0")}`;
  return name
    .replace(/[%{}]|[^!-~\x80-\uffff]/g, escapeCharacter)
    .replace(reserved, escapeCharacter);
}

export function formatKey(keyspace: string, tenant: string, id: string): string {
  return `${keyspace}:${tenant && `@${escapeName(tenant, /:/g)}:`}${escapeName(id, /^@/)}`;
}

/** The module makes holes of the other entries that must not be cached. */
function toCachedEntry(entry: string): string {
  return Buffer.byteLength(entry) > MAX_CACHED_BYTES ? "" : entry;
}

export class RecipeClient {
  readonly #servers: Servers;
  readonly #prefix: string;
  readonly #tenant: string;
  readonly #owner: string | null;

  constructor(servers: Servers, prefix: string, tenant: string, owner: string | null = null) {
    [this.#servers, this.#prefix, this.#tenant, this.#owner] = [servers, prefix, tenant, owner];
  }

  /** Null after any failure. */
  #tryCommand(...command: string[]): Promise<unknown> {
    const timeout = setTimeout(this.#servers.redisTimeoutMs, null, { ref: false });
    return Promise.race([this.#servers.sendCommand(command).catch(() => null), timeout]);
  }

  async append(id: string, entries: string[]): Promise<string> {
    const [call, startedAt] = [randomUUID(), performance.now()];
    const [ids, bodies] = [
      entries.map(() => randomUUID()),
      entries.map((text) => Buffer.from(text)),
    ];
    const sendAttempt = (retried: number | null) =>
      this.#servers.query<{ cursor: string; head: string; prev: string | null }>(
        "select * from agemem.append($1, $2, $3, $4, owner => $5, call => $6, retried => $7)",
        [this.#tenant, id, ids, bodies, this.#owner, call, retried],
      );
    const [appended] = await sendAttempt(null).catch(async (error: unknown) => {
      if (error instanceof pg.DatabaseError) {
        throw error;
      }
      await this.#servers.query("select agemem.fence_append($1)", [call]);
      return await sendAttempt((performance.now() - startedAt) / 1000 + RETRY_MARGIN_SECONDS);
    });
    const { cursor, head, prev } = appended!;
    const added = prev === null ? [] : ["PREV", prev, "ENTRIES", ...entries.map(toCachedEntry)];
    await this.#tryCommand(
      "CTX.APPEND_CURSOR",
      formatKey(this.#prefix, this.#tenant, id),
      head,
      ...added,
    );
    return cursor;
  }

  async readTail(id: string, limit: number): Promise<{ entries: string[]; source: string }> {
    const key = formatKey(this.#prefix, this.#tenant, id);
    const [current] = await this.#servers.query<{ head: string }>(
      "select (agemem.heads(array[$1], array[$2], array[$3]))[1] as head",
      [this.#tenant, id, this.#owner],
    );
    const reply = await this.#tryCommand("CTX.TAILGET", key, `${limit}`, "CURSOR", current!.head);
    const cachedEntries = (reply as [string, (string | null)[]] | null)?.[1];
    if (cachedEntries?.every((entry) => entry !== null)) {
      return { entries: cachedEntries, source: "Redis" };
    }
    const [first, ...rows] = await this.#servers.query<{ head: string; body: Buffer }>(
      "select * from agemem.tail($1, $2, $3, as_owner => $4)",
      [this.#tenant, id, limit, this.#owner],
    );
    const entries = rows.map((row) => row.body.toString());
    if (entries.length > 0) {
      await this.#tryCommand(
        "CTX.TAILSET",
        key,
        first!.head,
        `${limit}`,
        "ENTRIES",
        ...entries.map(toCachedEntry),
      );
    }
    return { entries, source: "Postgres" };
  }

  async eraseSession(id: string): Promise<void> {
    const sql = "select from agemem.erase_sessions($1, array[$2], $3)";
    await this.#servers.query(sql, [this.#tenant, id, this.#owner]);
    await this.applyPurges();
  }

  /** Registers the prefix, and carries out the purges of sessions and memories. */
  async applyPurges(): Promise<void> {
    const [, ...claimed] = await this.#servers.query<Purge>(
      "select * from agemem.claim_purges($1, true, $2)",
      [this.#prefix, PURGE_BATCH_SIZE],
    );
    for (const { kind, tenant, id, version } of claimed) {
      const suffix = { session: "", row: "", memory: "-mem" }[kind];
      const key = formatKey(this.#prefix + suffix, tenant, id);
      if (suffix !== undefined && (await this.#tryCommand("AGEMEM.ERASE", key, version)) !== null) {
        const sql = "select agemem.confirm_purges($1, $2, $3, $4, $5)";
        await this.#servers.query(sql, [this.#prefix, [kind], [tenant], [id], [version]]);
      }
    }
  }
}

// A session store for the Claude Agent SDK. It reads and writes the storage layout that
// `bindings/python/python/agemem/claude_agent_sdk.py` defines, and its summaries have the `sdk` "node".

import { hash } from "node:crypto";
import { isDeepStrictEqual } from "node:util";

import { foldSessionSummary } from "@anthropic-ai/claude-agent-sdk";
import type {
  SessionKey,
  SessionStore,
  SessionStoreEntry,
  SessionSummaryEntry,
} from "@anthropic-ai/claude-agent-sdk";

import { copyOptions } from "./calls.ts";
import { checkOptionNames, checkType } from "./encoding.ts";
import { Client, encodeJson, Entry, IdReusedError, InvalidError } from "./index.ts";
import type {
  OwnerOptions,
  Row,
  Session,
  SessionInfo,
  SessionWrite,
  SharedClientOptions,
  Snapshot,
} from "./index.ts";

type SummaryData = SessionSummaryEntry["data"];

export type AgememSessionStoreOptions = OwnerOptions;

const SDK_NAME = "node";

/** The summary must be folded again from all entries. */
class TranscriptRequiredError extends Error {}

function escapeComponent(parameter: string, component: string): string {
  checkType(parameter, component, "string");
  return component.replaceAll("%", "%25").replaceAll("/", "%2F");
}

function formatProjectPrefix(projectKey: string): string {
  return `claude/${escapeComponent("projectKey", projectKey)}/`;
}

function parseSessionId({ id }: SessionInfo): string {
  const component = id.slice(id.lastIndexOf("/") + 1);
  return component.replaceAll("%2F", "/").replaceAll("%25", "%");
}

function getUuid({ uuid }: SessionStoreEntry): string | undefined {
  return typeof uuid === "string" && uuid !== "" ? uuid : undefined;
}

/** Undefined if the row is missing, or if the other SDK wrote it. */
function getSummaryData(row: Row | null): SummaryData | undefined {
  const value = row?.value as { sdk?: unknown; data: SummaryData } | null | undefined;
  return value?.sdk === SDK_NAME ? value.data : undefined;
}

function foldEntries(
  data: SummaryData,
  key: SessionKey,
  entries: SessionStoreEntry[],
): SummaryData {
  return foldSessionSummary({ sessionId: key.sessionId, mtime: 0, data }, key, entries).data;
}

/** If `snapshot` lacks the entries, the write fails when it repeats one of them. */
function buildWrite(
  key: SessionKey,
  bodies: string[],
  snapshot: Snapshot<SessionStoreEntry>,
): SessionWrite<never> | undefined {
  const texts = snapshot.entries.map(String);
  if (isDeepStrictEqual(texts.slice(-bodies.length), bodies)) {
    return undefined;
  }
  const storedBodies = new Set(texts);
  const latestBodies = new Map(snapshot.items.map((item, index) => [getUuid(item), texts[index]]));
  const [entries, addedItems] = [new Array<Entry<never>>(), new Array<SessionStoreEntry>()];
  for (const body of bodies) {
    const item = JSON.parse(body) as SessionStoreEntry;
    const uuid = getUuid(item);
    if (uuid === undefined || latestBodies.get(uuid) !== body) {
      const hasId = uuid !== undefined && !storedBodies.has(body);
      entries.push(
        new Entry<never>(body, { id: hasId ? hash("sha256", body).slice(0, 32) : undefined }),
      );
      addedItems.push(item);
      storedBodies.add(body);
      latestBodies.set(uuid, body);
    }
  }
  let row;
  if (key.subpath === undefined) {
    const stored = snapshot.cursor.seq > 0 ? getSummaryData(snapshot.row) : undefined;
    if (stored === undefined && texts.length < snapshot.cursor.seq) {
      throw new TranscriptRequiredError();
    }
    const data = foldEntries(stored ?? foldEntries({}, key, snapshot.items), key, addedItems);
    row = isDeepStrictEqual(data, stored) ? undefined : { sdk: SDK_NAME, data };
  }
  return entries.length > 0 ? { entries, row, requiresNewIds: true } : undefined;
}

/** A `SessionStore` with all optional methods. */
export class AgememSessionStore implements SessionStore {
  readonly client: Client;
  readonly owner: string | undefined;

  constructor(client: Client, options: AgememSessionStoreOptions = {}) {
    checkOptionNames(options, ["owner"]);
    if (!(client instanceof Client)) {
      throw new TypeError("client must be an agemem Client");
    }
    const scoped = "owner" in options ? client.withOwner(options.owner as string) : client;
    this.client = scoped.withKind("claude");
    this.owner = scoped.owner ?? undefined;
  }

  /** Stores with equal client options share one client. */
  static fromUrl(
    options: SharedClientOptions & AgememSessionStoreOptions = {},
  ): AgememSessionStore {
    const { owner, ...clientOptions } = copyOptions(options);
    return new this(Client.fromUrl(clientOptions), "owner" in options ? { owner } : {});
  }

  /** The agemem session that stores the transcript of `key`. */
  getSession({ projectKey, sessionId, subpath }: SessionKey): Session<SessionStoreEntry> {
    const mainId = formatProjectPrefix(projectKey) + escapeComponent("sessionId", sessionId);
    if (subpath === undefined) {
      return this.client.session(mainId);
    }
    checkType("subpath", subpath, "string");
    if (subpath === "") {
      throw new InvalidError("subpath must not be empty: omit it for the main transcript");
    }
    return this.client.session(`${mainId}/${subpath}`, { parent: mainId });
  }

  /** Stores `entries` and the updated summary in one transaction. */
  async append(key: SessionKey, entries: SessionStoreEntry[]): Promise<void> {
    const session = this.getSession(key);
    const bodies = entries.map((entry, index) => {
      checkType(`entries[${index}]`, entry, "object");
      return encodeJson(entry);
    });
    const readAllAfter = [IdReusedError, TranscriptRequiredError];
    await session.modify((snapshot) => buildWrite(key, bodies, snapshot), {
      limit: 0,
      readAllAfter,
    });
  }

  /** The transcript, or null if it has no entry. */
  async load(key: SessionKey): Promise<SessionStoreEntry[] | null> {
    const entries = await this.getSession(key).items();
    return entries.length === 0 ? null : entries;
  }

  /** The main transcripts of a project. */
  async listSessions(projectKey: string): Promise<{ sessionId: string; mtime: number }[]> {
    const infos = await this.#listTranscripts({ prefix: formatProjectPrefix(projectKey) });
    return infos.map((info) => ({
      sessionId: parseSessionId(info),
      mtime: info.appendedAt.getTime(),
    }));
  }

  /** The summary of each main transcript of a project. */
  async listSessionSummaries(projectKey: string): Promise<SessionSummaryEntry[]> {
    const summaries: SessionSummaryEntry[] = [];
    for (const info of await this.#listTranscripts({ prefix: formatProjectPrefix(projectKey) })) {
      const key = { projectKey, sessionId: parseSessionId(info) };
      const data =
        getSummaryData(info.row) ?? foldEntries({}, key, await this.getSession(key).items());
      summaries.push({ sessionId: key.sessionId, mtime: info.appendedAt.getTime(), data });
    }
    return summaries;
  }

  /** Erases a transcript from every tier. A main transcript is erased with its subkeys. */
  async delete(key: SessionKey): Promise<void> {
    const session = this.getSession(key);
    // It waits for the appends that were called earlier.
    await session.modify(() => undefined, { limit: 0 });
    await session.erase();
  }

  /** The subpaths of a session. */
  async listSubkeys({ projectKey, sessionId }: Omit<SessionKey, "subpath">): Promise<string[]> {
    const mainId = this.getSession({ projectKey, sessionId }).id;
    const children = await this.#listTranscripts({ parent: mainId });
    return children.map((info) => info.id.slice(mainId.length + 1));
  }

  async #listTranscripts(filter: { prefix: string } | { parent: string }): Promise<SessionInfo[]> {
    const infos = this.client.iterateSessions(filter);
    return (await Array.fromAsync(infos)).filter((info) => info.entries > 0);
  }
}

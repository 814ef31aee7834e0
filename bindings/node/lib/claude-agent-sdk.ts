// A session store for the Claude Agent SDK. It reads and writes the storage layout that
// `bindings/python/python/agemem/claude_agent_sdk.py` defines, and its summaries have the `sdk` "node".

import { createHash } from "node:crypto";

import { foldSessionSummary } from "@anthropic-ai/claude-agent-sdk";
import type {
  SessionKey,
  SessionStore,
  SessionStoreEntry,
  SessionSummaryEntry,
} from "@anthropic-ai/claude-agent-sdk";

import { checkOptionNames, checkType } from "./encoding.ts";
import { Client, ConflictError, encodeJson, Entry, InvalidError } from "./index.ts";
import type { Cursor, OwnerOptions, Session, SessionInfo, SharedClientOptions } from "./index.ts";

type SummaryData = SessionSummaryEntry["data"];

export type AgememSessionStoreOptions = OwnerOptions;

const SDK_NAME = "node";
const SUMMARY_OVERHEAD_BYTES = 1000;

/** The summary of the history at `cursor`, which the local cache keeps as an attachment. */
class Summary {
  readonly cursor: Cursor;
  readonly data: SummaryData;
  /** The JSON of `data`, if the session row holds it. */
  readonly storedJson: string | undefined;

  constructor(cursor: Cursor, data: SummaryData, storedJson: string | undefined) {
    this.cursor = cursor;
    this.data = data;
    this.storedJson = storedJson;
  }
}

/** The last append that this thread has queued for each session id. */
const queuedAppends = new Map<string, Promise<void>>();

/** Runs `append` after the appends that were queued before it. */
async function enqueueAppend(sessionId: string, append: () => Promise<void>): Promise<void> {
  const queued = queuedAppends.get(sessionId)?.then(append, append) ?? append();
  queuedAppends.set(sessionId, queued);
  try {
    await queued;
  } finally {
    if (queuedAppends.get(sessionId) === queued) {
      queuedAppends.delete(sessionId);
    }
  }
}

async function retryOnConflict<Result>(operation: () => Promise<Result>): Promise<Result> {
  while (true) {
    try {
      return await operation();
    } catch (error) {
      if (!(error instanceof ConflictError)) {
        throw error;
      }
    }
  }
}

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

/** Omits an entry that has a `uuid` and repeats an earlier one of `entries`. */
function encodeTranscript(entries: SessionStoreEntry[]): Entry<never>[] {
  const encoded = entries.map((entry, index): [string | number, Entry<never>] => {
    checkType(`entries[${index}]`, entry, "object");
    const body = encodeJson(entry);
    const id = getUuid(entry) && createHash("sha256").update(body).digest("hex").slice(0, 32);
    return [id ?? index, new Entry<never>(body, { id })];
  });
  return [...new Map(encoded).values()];
}

/** Undefined if the row is missing, or if the other SDK wrote it. */
function getSummaryData(info: SessionInfo): SummaryData | undefined {
  const row = info.row?.value as { sdk?: unknown; data: SummaryData } | null | undefined;
  return info.entries > 0 && row?.sdk === SDK_NAME ? row.data : undefined;
}

function foldEntries(
  data: SummaryData,
  key: SessionKey,
  entries: SessionStoreEntry[],
): SummaryData {
  return foldSessionSummary({ sessionId: key.sessionId, mtime: 0, data }, key, entries).data;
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
    const { owner, ...clientOptions } = options;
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
    const [session, encoded] = [this.getSession(key), encodeTranscript(entries)];
    if (encoded.length === 0) {
      return;
    }
    await enqueueAppend(session.id, async () => {
      if (session.parent !== null) {
        await session.append(encoded);
      } else if (await retryOnConflict(() => this.#appendWithSummary(session, key, encoded))) {
        // The fold included entries that were skipped as duplicates.
        await retryOnConflict(() => this.#rebuildSummary(session, key));
      }
    });
  }

  /** The transcript with the latest version of each `uuid`, or null if it has no entry. */
  async load(key: SessionKey): Promise<SessionStoreEntry[] | null> {
    const entries = await this.getSession(key).items();
    const latest = new Map(entries.map((entry, index) => [getUuid(entry) ?? index, entry]));
    return latest.size === 0 ? null : [...latest.values()];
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
      const data = getSummaryData(info) ?? foldEntries({}, key, await this.getSession(key).items());
      summaries.push({ sessionId: key.sessionId, mtime: info.appendedAt.getTime(), data });
    }
    return summaries;
  }

  /** Erases a transcript from every tier. A main transcript is erased with its subkeys. */
  async delete(key: SessionKey): Promise<void> {
    await this.getSession(key).erase();
  }

  /** The subpaths of a session. */
  async listSubkeys({ projectKey, sessionId }: Omit<SessionKey, "subpath">): Promise<string[]> {
    const mainId = this.getSession({ projectKey, sessionId }).id;
    const children = await this.#listTranscripts({ parent: mainId });
    return children.map((info) => info.id.slice(mainId.length + 1));
  }

  /** Returns whether any entry was a duplicate. It may throw ConflictError. */
  async #appendWithSummary(
    session: Session<SessionStoreEntry>,
    key: SessionKey,
    encoded: Entry<never>[],
  ): Promise<boolean> {
    const attachment = session.getAttachment();
    const summary =
      attachment instanceof Summary ? attachment : await this.#readSummary(session, key);
    // After a conflict or a failure, the next attempt reads the summary again.
    session.setAttachment(summary.cursor, undefined, 0);
    const added = encoded.map(({ body }) => JSON.parse(body as string) as SessionStoreEntry);
    const data = foldEntries(summary.data, key, added);
    const json = encodeJson(data);
    const row = json === summary.storedJson ? undefined : { sdk: SDK_NAME, data };
    const cursor = await session.append(encoded, { expected: summary.cursor, row });
    if (cursor.seq !== summary.cursor.seq + encoded.length) {
      return true;
    }
    const sizeBytes = SUMMARY_OVERHEAD_BYTES + 4 * json.length;
    session.setAttachment(cursor, new Summary(cursor, data, json), sizeBytes);
    return false;
  }

  async #readSummary(session: Session<SessionStoreEntry>, key: SessionKey): Promise<Summary> {
    // A listing gives the cursor and the row from one snapshot.
    const [info] = await this.client.sessions({ prefix: session.id, limit: 1 });
    const data = info?.id === session.id ? getSummaryData(info) : undefined;
    if (info !== undefined && data !== undefined) {
      return new Summary(info.cursor, data, encodeJson(data));
    }
    const { cursor, items } = await session.tail({ limit: Infinity });
    return new Summary(cursor, foldEntries({}, key, items), undefined);
  }

  /** Folds the whole transcript. It may throw ConflictError. */
  async #rebuildSummary(session: Session<SessionStoreEntry>, key: SessionKey): Promise<void> {
    const { cursor, items } = await session.tail({ limit: Infinity });
    const row = encodeJson({ sdk: SDK_NAME, data: foldEntries({}, key, items) });
    if (cursor.seq > 0 && (await session.row())?.json.toString() !== row) {
      await session.append([], { expected: cursor, row });
    }
  }

  async #listTranscripts(filter: { prefix: string } | { parent: string }): Promise<SessionInfo[]> {
    const infos = this.client.iterateSessions(filter);
    return (await Array.fromAsync(infos)).filter((info) => info.entries > 0);
  }
}

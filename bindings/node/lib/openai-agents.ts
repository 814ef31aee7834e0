// A session store for the OpenAI Agents SDK.

import { createHash } from "node:crypto";
import { createRequire } from "node:module";
import { isDeepStrictEqual } from "node:util";

import type * as sdk from "@openai/agents";
import type {
  AgentInputItem,
  SessionHistoryRewriteArgs,
  SessionHistoryRewriteAwareSession,
  SessionHistoryTransaction,
  SessionHistoryTransactionArgs,
  SessionHistoryTransactionAwareSession,
} from "@openai/agents";

import { checkOptionNames } from "./encoding.ts";
import {
  Client,
  ConflictError,
  decodeEntry,
  encodeJson,
  Entry,
  HistoryGoneError,
} from "./index.ts";
import type {
  Budget,
  Cursor,
  Level,
  OwnerOptions,
  Session,
  SharedClientOptions,
  StoredEntry,
} from "./index.ts";

type Item = AgentInputItem;

/** With `maxEntries` or `maxTokens`, the model gets a context window. */
export type AgememSessionOptions = Budget &
  OwnerOptions & {
    level?: Level | undefined;
    /** Gives each added item's token count, in place of the estimate. */
    countTokens?: ((item: AgentInputItem) => number) | undefined;
  };

/** Shows that a transaction was applied: the hashes of its `operationId` and of its content. */
interface Receipt {
  operation: string;
  content: string;
}

const OPTION_NAMES = ["owner", "level", "maxEntries", "maxTokens", "countTokens"];
/** The id of the last entry that a transaction writes is its receipt. */
const RECEIPT_ID = /^operation:(?<operation>\w{32}):(?<content>\w{32})$/;

/**
 * The SDK's error, from the copy that the application has loaded. Importing a second copy, which has
 * another module format, would install its default trace exporter.
 */
async function createUserError(message: string): Promise<Error> {
  const require = createRequire(import.meta.url);
  const loaded = require.cache[require.resolve("@openai/agents")]?.exports as
    typeof sdk | undefined;
  return new (loaded ?? (await import("@openai/agents"))).UserError(message);
}

function hashText(text: string): string {
  return createHash("sha256").update(text).digest("hex").slice(0, 32);
}

/** What a read returns after `value` has been stored. */
function normalizeValue<Value>(value: Value): Value {
  return JSON.parse(encodeJson(value)) as Value;
}

/** The hash does not depend on the order of keys. */
function hashTransaction(transaction: SessionHistoryTransaction): string {
  const sortKeys = (_: string, value: unknown): unknown =>
    typeof value === "object" && value !== null && !Array.isArray(value)
      ? Object.fromEntries(Object.entries(value).toSorted(([a], [b]) => (a < b ? -1 : 1)))
      : value;
  return hashText(JSON.stringify(transaction, sortKeys));
}

/** The items that a transaction removes, and those that it adds. */
async function splitTransaction(transaction: SessionHistoryTransaction): Promise<[Item[], Item[]]> {
  const lists =
    transaction.type === "append_items"
      ? [[], transaction.items]
      : [transaction.expectedSuffix, transaction.replacement];
  const isKnownType = ["append_items", "replace_suffix"].includes(transaction.type);
  if (!isKnownType || !lists.every(Array.isArray)) {
    throw await createUserError(
      "transaction must be append_items or replace_suffix, with arrays of items",
    );
  }
  return lists as [Item[], Item[]];
}

/** An entry that stores `entry` again. */
function copyEntry({ body, id, tokens, pinned }: StoredEntry<Item>): Entry<Item> {
  return new Entry<Item>(body, { id, tokens, pinned });
}

/** The SDK's `Session`, with its optional atomic methods. */
export class AgememSession
  implements SessionHistoryTransactionAwareSession, SessionHistoryRewriteAwareSession
{
  /** The agemem session that stores the items. */
  readonly session: Session<AgentInputItem>;
  readonly #client: Client;
  readonly #options: AgememSessionOptions;
  #isLastCallRead = false;

  constructor(sessionId: string, client: Client, options: AgememSessionOptions = {}) {
    checkOptionNames(options, OPTION_NAMES);
    if (!(client instanceof Client)) {
      throw new TypeError("client must be an agemem Client");
    }
    this.#client = "owner" in options ? client.withOwner(options.owner as string) : client;
    this.session = this.#client.session(sessionId);
    this.#options = options;
  }

  /** Sessions with equal client options share one client. */
  static fromUrl(
    sessionId: string,
    options: SharedClientOptions & AgememSessionOptions = {},
  ): AgememSession {
    const { owner, level, maxEntries, maxTokens, countTokens, ...clientOptions } = options;
    const sessionOptions = {
      level,
      maxEntries,
      maxTokens,
      countTokens,
      ...("owner" in options && { owner }),
    };
    return new this(sessionId, Client.fromUrl(clientOptions), sessionOptions);
  }

  getSessionId(): Promise<string> {
    return Promise.resolve(this.session.id);
  }

  /** The last `limit` items, or else the context window, or else the whole history. */
  async getItems(limit?: number): Promise<AgentInputItem[]> {
    const { maxEntries, maxTokens, level } = this.#options;
    const options = { limit: limit && Math.max(limit, 0), maxEntries, maxTokens, level };
    this.#isLastCallRead = true;
    return await this.session.items(options);
  }

  /** Appends items, all or none. */
  async addItems(items: AgentInputItem[]): Promise<void> {
    this.#isLastCallRead = false;
    if (items.length > 0) {
      await this.session.append(this.#toEntries(items));
    }
  }

  /** Removes the newest item and returns it. */
  async popItem(): Promise<AgentInputItem | undefined> {
    const body = await this.session.pop();
    return body === null ? undefined : (decodeEntry(body) as Item);
  }

  /**
   * Removes every item, and forgets which transactions were applied.
   *
   * The SDK's compaction wrapper takes `getItems()` for the whole history, and then calls this. So
   * directly after a read, it fails if the history has items outside the window.
   */
  async clearSession(): Promise<void> {
    const { maxEntries, maxTokens } = this.#options;
    if (this.#isLastCallRead && (maxEntries !== undefined || maxTokens !== undefined)) {
      const window = await this.session.window({ maxEntries, maxTokens });
      if (window.entries.length < window.cursor.seq) {
        throw await createUserError(
          "clearSession() after getItems() would delete items outside the window: compact a " +
            "session without maxEntries and maxTokens, or call session.session.clear()",
        );
      }
    }
    await this.#getReceiptSession().erase();
    await this.session.clear();
  }

  /** Replaces the history in one transaction. */
  async replaceHistoryWithCompaction(items: AgentInputItem[]): Promise<void> {
    await this.session.replace(await this.session.cursor(), this.#toEntries(items));
  }

  /** The items as JSON stores them: without undefined members, and with bytes in base64. */
  prepareHistoryItemsForPersistenceComparison(items: AgentInputItem[]): AgentInputItem[] {
    return normalizeValue(items);
  }

  /** Replaces function calls in one transaction. It reads the whole history. */
  async applyHistoryMutations({ mutations }: SessionHistoryRewriteArgs): Promise<void> {
    await this.#retryOnConflict(async (cursor, storedEntries) => {
      const replacements = new Map(
        mutations
          .filter((mutation) => mutation.type === "replace_function_call")
          .map((mutation) => [mutation.callId, this.#toEntries([mutation.replacement])]),
      );
      const getCallId = ({ item }: StoredEntry<Item>): string | undefined =>
        item.type === "function_call" && replacements.has(item.callId) ? item.callId : undefined;
      const keptCount = storedEntries.findIndex((entry) => getCallId(entry) !== undefined);
      if (keptCount >= 0) {
        // The first call with an id takes the replacement, and any later one is removed.
        const entries = storedEntries.slice(keptCount).flatMap((entry) => {
          const callId = getCallId(entry);
          return callId === undefined
            ? copyEntry(entry)
            : (replacements.get(callId)?.splice(0) ?? []);
        });
        await this.#replaceSuffix(cursor, storedEntries, keptCount, entries);
      }
    });
  }

  /**
   * Applies a transaction atomically, once for each `operationId`. It reads the whole history.
   *
   * The receipt commits with the change, as the id of its last entry. It is then copied to a child
   * session, where it outlives that entry.
   */
  async applyHistoryTransaction(args: SessionHistoryTransactionArgs): Promise<void> {
    const { operationId } = args;
    if (typeof operationId !== "string" || operationId.trim() === "") {
      throw await createUserError("operationId must be a non-empty string");
    }
    const transaction = normalizeValue(args.transaction);
    const [expectedSuffix, addedItems] = await splitTransaction(transaction);
    const receipt = { operation: hashText(operationId), content: hashTransaction(transaction) };
    const receiptSession = this.#getReceiptSession();

    await this.#retryOnConflict(async (cursor, storedEntries) => {
      const copiedReceipts = await receiptSession.items();
      const entryReceipts = storedEntries.flatMap(
        (entry) => (RECEIPT_ID.exec(entry.id)?.groups as Receipt | undefined) ?? [],
      );
      const stored = [...copiedReceipts, ...entryReceipts].find(
        ({ operation }) => operation === receipt.operation,
      );
      if (stored !== undefined) {
        if (stored.content !== receipt.content) {
          throw await createUserError(
            "operationId was already applied with a different transaction",
          );
        }
        return;
      }
      let keptCount = storedEntries.length - expectedSuffix.length;
      const suffix = storedEntries.slice(Math.max(keptCount, 0)).map((entry) => entry.item);
      if (!isDeepStrictEqual(suffix, expectedSuffix)) {
        throw await createUserError(
          "the history does not end with the transaction's expectedSuffix",
        );
      }
      const entries = this.#toEntries(addedItems);
      const lastKept = storedEntries[keptCount - 1];
      if (entries.length === 0 && expectedSuffix.length > 0 && lastKept !== undefined) {
        // Without a new entry, the last kept one is stored again to carry the receipt.
        entries.push(copyEntry(lastKept));
        keptCount -= 1;
      }
      const last = entries.pop();
      if (last !== undefined) {
        const id = `operation:${receipt.operation}:${receipt.content}`;
        entries.push(new Entry(last.body, { id, tokens: last.tokens, pinned: last.pinned }));
      }
      await this.#replaceSuffix(cursor, storedEntries, keptCount, entries);
    });
    await receiptSession.append([new Entry(receipt, { id: receipt.operation })]);
  }

  #getReceiptSession(): Session<Receipt> {
    const { id } = this.session;
    return this.#client.session(`openai-agents-receipts/${hashText(id)}`, { parent: id });
  }

  #toEntries(items: Item[]): Entry<Item>[] {
    const { countTokens } = this.#options;
    return items.map((item) => new Entry<Item>(item, { tokens: countTokens?.(item) }));
  }

  /** Runs `changeHistory` on the current history until no other writer interferes. */
  async #retryOnConflict(
    changeHistory: (cursor: Cursor, storedEntries: StoredEntry<Item>[]) => Promise<void>,
  ): Promise<void> {
    while (true) {
      try {
        const cursor = await this.session.cursor();
        await changeHistory(
          cursor,
          await Array.fromAsync(this.session.iterateEntries({ at: cursor })),
        );
        return;
      } catch (error) {
        if (!(error instanceof ConflictError || error instanceof HistoryGoneError)) {
          throw error;
        }
      }
    }
  }

  /** Keeps the first `keptCount` entries of the history at `expected`, and appends `entries`. */
  async #replaceSuffix(
    expected: Cursor,
    storedEntries: StoredEntry<Item>[],
    keptCount: number,
    entries: Entry<Item>[],
  ): Promise<void> {
    if (keptCount === storedEntries.length) {
      await this.session.append(entries, { expected });
      return;
    }
    const { backend, sessionId, epoch } = expected;
    const emptyCursor = { backend, sessionId, seq: 0, rawSha256: "", epoch, chain: "" };
    const at = storedEntries[keptCount - 1]?.cursor ?? emptyCursor;
    await this.session.truncate(at, { entries, expected });
  }
}

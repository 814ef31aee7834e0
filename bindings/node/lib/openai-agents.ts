// A session store for the OpenAI Agents SDK.

import type {
  AgentInputItem,
  OpenAIResponsesCompactionArgs,
  OpenAIResponsesCompactionResult,
  OpenAIResponsesCompactionSession,
  OpenAIResponsesCompactionSessionOptions,
  RunContext,
  SessionHistoryRewriteArgs,
  SessionHistoryRewriteAwareSession,
  SessionHistoryTransactionArgs,
  SessionHistoryTransactionAwareSession,
} from "@openai/agents";

import { copyOptions } from "./calls.ts";
import { checkOptionNames } from "./encoding.ts";
import { Client, ConflictError, decodeEntry, Entry } from "./index.ts";
import type { Budget, Level, OwnerOptions, Session, SharedClientOptions } from "./index.ts";
import { loadSdk } from "./openai-sdk.ts";
import {
  applyMutations,
  applyTransaction,
  normalizeValue,
  openReceipts,
  removeCompactedItems,
} from "./openai-transactions.ts";

type Item = AgentInputItem;
type CompactionParameters = Parameters<OpenAIResponsesCompactionSession["runCompaction"]>;

/** With `maxEntries` or `maxTokens`, the model gets a context window. */
export type AgememSessionOptions = Budget &
  OwnerOptions & {
    level?: Level | undefined;
    /** Gives each added item's token count, in place of the estimate. */
    countTokens?: ((item: AgentInputItem) => number) | undefined;
    /** Compacts the history, with these options of `OpenAIResponsesCompactionSession`. */
    compaction?: Omit<OpenAIResponsesCompactionSessionOptions, "underlyingSession"> | undefined;
  };

const OPTION_NAMES = ["owner", "level", "maxEntries", "maxTokens", "countTokens", "compaction"];

/** The SDK's `Session`, with its optional atomic methods. */
export class AgememSession
  implements SessionHistoryTransactionAwareSession, SessionHistoryRewriteAwareSession
{
  readonly acceptsRunContext = true;
  /** The agemem session that stores the items. */
  readonly session: Session<AgentInputItem>;
  readonly #client: Client;
  readonly #options: AgememSessionOptions;
  readonly #budget: Budget;

  constructor(sessionId: string, client: Client, options: AgememSessionOptions = {}) {
    checkOptionNames(options, OPTION_NAMES);
    if (!(client instanceof Client)) {
      throw new TypeError("client must be an agemem Client");
    }
    this.#client = "owner" in options ? client.withOwner(options.owner as string) : client;
    this.session = this.#client.session(sessionId);
    this.#options = options;
    this.#budget = { maxEntries: options.maxEntries, maxTokens: options.maxTokens };
  }

  /** Sessions with equal client options share one client. */
  static fromUrl(
    sessionId: string,
    options: SharedClientOptions & AgememSessionOptions = {},
  ): AgememSession {
    const groups = Object.groupBy(Object.entries(copyOptions(options)), ([name]) =>
      OPTION_NAMES.includes(name) ? "session" : "client",
    );
    const client = Client.fromUrl(Object.fromEntries(groups.client ?? []));
    return new this(sessionId, client, Object.fromEntries(groups.session ?? []));
  }

  getSessionId(): Promise<string> {
    return Promise.resolve(this.session.id);
  }

  /** The last `limit` items, or else the context window, or else the whole history. */
  async getItems(limit?: number, runContext?: RunContext): Promise<AgentInputItem[]> {
    const { level } = this.#options;
    if (limit !== undefined) {
      return await this.session.items({ limit: limit && Math.max(limit, 0), level });
    }
    const isResumed =
      this.#hasBudget() && Object.keys(runContext?.toJSON().approvals ?? {}).length > 0;
    return await (isResumed ? this.#readTurn() : this.session.items({ ...this.#budget, level }));
  }

  /** Appends items, all or none. */
  async addItems(items: AgentInputItem[]): Promise<void> {
    if (items.length > 0) {
      await this.session.append(items.map(this.#toEntry));
    }
  }

  /** Removes the newest item and returns it. */
  async popItem(): Promise<AgentInputItem | undefined> {
    const body = await this.session.pop();
    return body === null ? undefined : (decodeEntry(body) as Item);
  }

  /** Removes every item, and forgets which transactions were applied. */
  async clearSession(): Promise<void> {
    // That wrapper does not identify itself. It replaces a history by this call and an append, and
    // so deletes what it has not read.
    if (new Error().stack?.includes("replaceUnderlyingSessionItems") === true) {
      const { UserError } = await loadSdk();
      throw new UserError(
        "OpenAIResponsesCompactionSession can lose items: pass its options to AgememSession as `compaction`",
      );
    }
    await this.session.clear();
    await openReceipts(this.#client, this.session.id).erase();
  }

  /**
   * Appends a compaction item with what follows it. The runner sends nothing that precedes it, and
   * its next call, `runCompaction`, removes what the model has received.
   */
  async replaceHistoryWithCompaction(items: AgentInputItem[]): Promise<void> {
    const entries = items.map(this.#toEntry);
    await (this.#hasBudget()
      ? this.session.replace(await this.session.cursor(), entries, { ...this.#budget, limit: 0 })
      : this.session.append(entries));
  }

  /** The items as JSON stores them: without undefined members, and with bytes in base64. */
  prepareHistoryItemsForPersistenceComparison(items: AgentInputItem[]): AgentInputItem[] {
    return normalizeValue(items);
  }

  /** Replaces function calls in one transaction. It reads the whole history. */
  async applyHistoryMutations(args: SessionHistoryRewriteArgs): Promise<void> {
    await applyMutations(this.session, args, this.#toEntry);
  }

  /** Applies a transaction atomically, once for each `operationId`. */
  async applyHistoryTransaction(args: SessionHistoryTransactionArgs): Promise<void> {
    await applyTransaction(this.#client, this.session, args, this.#toEntry);
  }

  /**
   * With the option `compaction`, puts a summary in place of the window or the history. The SDK's
   * wrapper decides and makes the request, on a copy. Items that are appended concurrently stay.
   */
  async runCompaction(
    args?: OpenAIResponsesCompactionArgs,
    ...[runContext, ownership, modelExchange]: CompactionParameters extends [
      unknown?,
      ...infer Rest,
    ]
      ? Rest
      : never
  ): Promise<OpenAIResponsesCompactionResult | null> {
    await removeCompactedItems(this.session, modelExchange?.items ?? []);
    if (this.#options.compaction === undefined || ownership === null) {
      return null;
    }
    const { MemorySession, OpenAIResponsesCompactionSession } = await loadSdk();
    const [cursor, initialItems] = await this.session.itemsWithCursor(this.#budget);
    const copy = new MemorySession({ initialItems });
    const wrapper = new OpenAIResponsesCompactionSession({
      ...this.#options.compaction,
      underlyingSession: copy,
    });
    const copyOwnership = ownership && (await wrapper.getItemsWithCompactionOwnership()).ownership;
    // Only the exchange shows what a response covers. Without it, the request carries the items.
    const safeArgs = ownership === undefined ? { ...args, compactionMode: "input" as const } : args;
    const result = await wrapper.runCompaction(safeArgs, runContext, copyOwnership, modelExchange);
    if (result !== null) {
      await this.session
        .replace(cursor, (await copy.getItems()).map(this.#toEntry), this.#budget)
        .catch((error: unknown) => {
          // The history was cleared or rewritten during the request, which outdates the summary.
          if (!(error instanceof ConflictError)) {
            throw error;
          }
        });
    }
    return result;
  }

  /** With this and the next method, the runner tells `runCompaction` what the model has received. */
  async getItemsWithCompactionOwnership(
    runContext?: RunContext,
  ): Promise<{ items: AgentInputItem[]; ownership: object }> {
    return { items: await this.getItems(undefined, runContext), ownership: {} };
  }

  async addItemsWithCompactionOwnership(items: AgentInputItem[]): Promise<void> {
    await this.addItems(items);
  }

  #hasBudget(): boolean {
    return Object.values(this.#budget).some((limit) => limit !== undefined);
  }

  readonly #toEntry = (item: Item): Entry<Item> =>
    new Entry<Item>(item, { tokens: this.#options.countTokens?.(item) });

  /**
   * The window at the last user message, and all items since. A run that resumes after an approval
   * compares its reads before and after an append, so the start must not move within the turn.
   */
  async #readTurn(): Promise<Item[]> {
    const [at, laterItems] = [await this.session.cursor(), new Array<Item>()];
    while (laterItems.length < at.seq) {
      const { entries } = await this.session.page({
        at,
        before: at.seq - laterItems.length + 1,
        limit: 100,
      });
      for (const { item, cursor } of entries.toReversed()) {
        if ("role" in item && item.role === "user") {
          return [
            ...(await this.session.items({ ...this.#budget, level: cursor })),
            ...laterItems.toReversed(),
          ];
        }
        laterItems.push(item);
      }
    }
    return laterItems.toReversed();
  }
}

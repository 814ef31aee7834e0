// The Agents SDK's history transactions and mutations, as writes to a session.

import { createHash } from "node:crypto";
import { isDeepStrictEqual } from "node:util";

import type {
  AgentInputItem,
  SessionHistoryRewriteArgs,
  SessionHistoryTransactionArgs,
} from "@openai/agents";

import { type Client, encodeJson, Entry, type Session } from "./index.ts";
import { loadSdk } from "./openai-sdk.ts";

type Item = AgentInputItem;
type ToEntry = (item: Item) => Entry<Item>;

/** Shows that a transaction was applied: the hashes of its `operationId` and of its content. */
interface Receipt {
  operation: string;
  content: string;
}

function hashText(text: string): string {
  return createHash("sha256").update(text).digest("hex").slice(0, 32);
}

/** What a read returns after `value` has been stored. */
export function normalizeValue<Value>(value: Value): Value {
  return JSON.parse(encodeJson(value)) as Value;
}

function sortKeys(_: string, value: unknown): unknown {
  return typeof value === "object" && value !== null && !Array.isArray(value)
    ? Object.fromEntries(Object.entries(value).toSorted(([a], [b]) => (a < b ? -1 : 1)))
    : value;
}

/** The child session that records which transactions were applied. */
export function openReceipts(client: Client, sessionId: string): Session<Receipt> {
  return client.session(`openai-agents-receipts/${hashText(sessionId)}`, { parent: sessionId });
}

/** Applies a transaction together with its receipt, unless it has one. */
export async function applyTransaction(
  client: Client,
  session: Session<Item>,
  { operationId, ...args }: SessionHistoryTransactionArgs,
  toEntry: ToEntry,
): Promise<void> {
  const [transaction, { UserError }] = [normalizeValue(args.transaction), await loadSdk()];
  if (typeof operationId !== "string" || operationId.trim() === "") {
    throw new UserError("operationId must be a non-empty string");
  }
  const [expectedSuffix, addedItems] =
    transaction.type === "append_items"
      ? [[], transaction.items]
      : [transaction.expectedSuffix, transaction.replacement];
  const isKnownType = ["append_items", "replace_suffix"].includes(transaction.type);
  if (!isKnownType || ![expectedSuffix, addedItems].every(Array.isArray)) {
    throw new UserError("transaction must be append_items or replace_suffix, with arrays of items");
  }
  const receipt = {
    operation: hashText(operationId),
    content: hashText(JSON.stringify(transaction, sortKeys)),
  };
  const receipts = openReceipts(client, session.id);
  await session.modify(
    async ({ cursor, items }) => {
      const stored = await receipts.getEntry(receipt.operation);
      if (stored !== null && stored.item.content !== receipt.content) {
        throw new UserError("operationId was already applied with a different transaction");
      } else if (stored !== null) {
        return undefined;
      } else if (!isDeepStrictEqual(items, expectedSuffix)) {
        throw new UserError("the history does not end with the transaction's expectedSuffix");
      }
      const entries = [new Entry(receipt, { id: receipt.operation })];
      return {
        fromId: items.length > 0 ? cursor.seq - items.length + 1 : undefined,
        entries: addedItems.map(toEntry),
        otherWrites: [[receipts.id, { parent: session.id, entries }]],
      };
    },
    { limit: expectedSuffix.length },
  );
}

/** The first function call with an id takes its replacement, and any later one is removed. */
export async function applyMutations(
  session: Session<Item>,
  { mutations }: SessionHistoryRewriteArgs,
  toEntry: ToEntry,
): Promise<void> {
  const replacements = new Map(
    mutations
      .filter(({ type }) => type === "replace_function_call")
      .map((mutation) => [mutation.callId, toEntry(mutation.replacement)]),
  );
  await session.modify(({ items }) => {
    const [seenIds, updates, removed] = [
      new Set<string>(),
      new Map<number, Entry<Item>>(),
      new Array<number>(),
    ];
    for (const [index, item] of items.entries()) {
      const replacement = item.type === "function_call" && replacements.get(item.callId);
      if (replacement && seenIds.has(item.callId)) {
        removed.push(index + 1);
      } else if (replacement) {
        seenIds.add(item.callId);
        updates.set(index + 1, replacement);
      }
    }
    return { updates, removed };
  });
}

/** The runner may omit an item's id from the model's input. */
function formatContent(item: Item): string {
  return JSON.stringify({ ...normalizeValue(item), id: undefined }, sortKeys);
}

/** If a model's input and output have a compaction item, removes the stored items that it covers. */
export async function removeCompactedItems(
  session: Session<Item>,
  exchangedItems: readonly Item[],
): Promise<void> {
  const boundary = exchangedItems.findLastIndex(({ type }) => type === "compaction");
  if (boundary <= 0) {
    return;
  }
  const contents = exchangedItems.slice(0, boundary + 1).map(formatContent);
  const summary = contents.pop();
  await session.modify(({ items }) => {
    const [unmatched, removed] = [Map.groupBy(contents, (content) => content), new Array<number>()];
    const storedContents = items.map(formatContent);
    for (let seq = storedContents.lastIndexOf(summary ?? ""); seq > 0; seq--) {
      if (unmatched.get(storedContents[seq - 1] ?? "")?.pop() !== undefined) {
        removed.push(seq);
      }
    }
    return { removed };
  });
}

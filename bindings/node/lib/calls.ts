// From option objects to the named arguments of the client's table of calls.

import { fileURLToPath } from "node:url";

import { checkType, encodeBody, encodeJson } from "./encoding.ts";
import { addon, type Handle, runNativeCall, toCamelCase } from "./native.ts";
import type { CallOptions } from "./options.ts";
import { recordFailure, startSpan } from "./tracing.ts";

/** The native code takes a cursor as its JSON text. */
export function encodeCursor(cursor: unknown): unknown {
  return typeof cursor === "object" && cursor !== null ? encodeJson(cursor) : cursor;
}

export function encodePath(path: string | URL): string {
  return path instanceof URL ? fileURLToPath(path) : path;
}

/** An iterable becomes an array. Anything else is left for the native call to reject. */
export function collectElements(elements: unknown): unknown {
  if (typeof elements !== "object" || elements === null || !(Symbol.iterator in elements)) {
    return elements;
  }
  const iterator = Iterator.from(elements as Iterable<unknown>);
  // One more than the native limit of an array.
  return iterator.take(addon.MAX_ENTRIES_PER_CALL + 1).toArray();
}

/** Leaving one of these out widens the scope, so `undefined` does not count as that. */
const SCOPE_NAMES = new Set(["tenant", "owner", "kind"]);

function encodeArgument(name: string, value: unknown): unknown {
  switch (name) {
    case "expected":
    case "at":
    case "upto":
    case "cursor":
    case "level":
    case "after":
      return encodeCursor(value);
    case "row":
    case "metadata":
      return value === null ? null : encodeBody(value);
    case "removed":
    case "ids":
    case "forget":
      return collectElements(value);
    case "limit":
      return value === Infinity ? Number.MAX_SAFE_INTEGER : value;
    case "path":
      return encodePath(value as string | URL);
    default:
      return value;
  }
}

/** The names of an object's members, with the accessors that it inherits from a class. */
function listNames(object: object): string[] {
  const prototype = Object.getPrototypeOf(object) as object | null;
  if (prototype === null || Object.getPrototypeOf(prototype) === null) {
    return Object.keys(object);
  }
  const inherited = Object.entries(Object.getOwnPropertyDescriptors(prototype))
    .filter(([, descriptor]) => "get" in descriptor)
    .map(([name]) => name);
  return [...new Set([...Object.keys(object), ...inherited, ...listNames(prototype)])];
}

/** A plain copy, with the members that a spread would drop. */
export function copyOptions<Options extends object>(options: Options): Options {
  checkType("options", options, "object");
  return Object.fromEntries(
    listNames(options).map((name) => [name, Reflect.get(options, name)]),
  ) as Options;
}

const nativeNames = new Map<string, string>();

function toNativeName(name: string): string {
  if (!/^[a-zA-Z]{1,30}$/.test(name)) {
    throw new TypeError(`unknown argument ${JSON.stringify(name)}`);
  }
  return name.replace(/[A-Z]/g, (initial) => `_${initial.toLowerCase()}`);
}

/**
 * The names and values of the members of `sources`, alternating. The native call rejects a name that
 * it does not declare, since a misspelt `owner` or `expected` would drop a safeguard.
 */
export function listArguments(...sources: object[]): unknown[] {
  const values: unknown[] = [];
  for (const source of sources) {
    checkType("options", source, "object");
    for (const name of listNames(source)) {
      const value: unknown = Reflect.get(source, name);
      if (name !== "signal" && (value !== undefined || SCOPE_NAMES.has(name))) {
        const nativeName = nativeNames.getOrInsertComputed(name, toNativeName);
        values.push(nativeName, encodeArgument(name, value));
      }
    }
  }
  return values;
}

/** Runs a call whose arguments are the members of `required` and of `options`. */
export async function runCall<Result>(
  handle: Handle,
  name: string,
  required: object,
  options: CallOptions = {},
): Promise<Result> {
  const values = listArguments(required, options);
  const signal = options.signal ?? undefined;
  if (signal !== undefined && typeof signal.throwIfAborted !== "function") {
    throw new TypeError("signal must be an AbortSignal");
  }
  const span = startSpan(name);
  try {
    return (await runNativeCall(handle, name, values, signal)) as Result;
  } catch (error) {
    if (span !== undefined) {
      recordFailure(span, error);
    }
    throw error;
  } finally {
    span?.end();
  }
}

/** A report with camelCase field names. The keys of a distribution are data, and stay. */
export function convertReport(report: unknown): unknown {
  if (typeof report !== "object" || report === null) {
    return report;
  }
  const fields = Object.entries(report).map(([name, value]): [string, unknown] => [
    toCamelCase(name),
    name === "ttl_distribution" || name === "ttl" ? value : convertReport(value),
  ]);
  return Object.fromEntries(fields);
}

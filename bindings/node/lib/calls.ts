// From option objects to the positional arguments of the client's table of calls.

import { fileURLToPath } from "node:url";

import { checkOptionNames, encodeBody, encodeJson } from "./encoding.ts";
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

function encodeOption(name: string, value: unknown): unknown {
  switch (name) {
    case "expected":
    case "at":
    case "level":
    case "after":
      return encodeCursor(value);
    case "row":
    case "metadata":
      return value === undefined || value === null ? null : encodeBody(value);
    default:
      return value;
  }
}

/** The values of `names` in order. `options` may also have a `signal`. */
export function listOptions(options: object, names: readonly string[]): unknown[] {
  checkOptionNames(options, [...names, "signal"]);
  return names.map((name) => encodeOption(name, Reflect.get(options, name)));
}

/** Runs a call with `values` as its arguments. The caller has validated its other options. */
export async function runCallWithSignal<Result>(
  handle: Handle,
  name: string,
  values: unknown[],
  signal: AbortSignal | null | undefined,
): Promise<Result> {
  if (signal !== undefined && signal !== null && typeof signal.throwIfAborted !== "function") {
    throw new TypeError("signal must be an AbortSignal");
  }
  const span = startSpan(name);
  try {
    return (await runNativeCall(handle, name, values, signal ?? undefined)) as Result;
  } catch (error) {
    if (span !== undefined) {
      recordFailure(span, error);
    }
    throw error;
  } finally {
    span?.end();
  }
}

/** Runs a call whose arguments are `values` and then the options `optionNames`. */
export function runCall<Result>(
  handle: Handle,
  name: string,
  values: unknown[],
  options: CallOptions,
  optionNames: readonly string[] = [],
): Promise<Result> {
  const allValues = [...values, ...listOptions(options, optionNames)];
  return runCallWithSignal(handle, name, allValues, options.signal);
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

// Encoding values as entries. JSON's own types come out as the Python package writes them.

import { types } from "node:util";

import { InvalidError } from "./errors.ts";
import { addon, bridge } from "./native.ts";
import { decodeBody } from "./templates.ts";

const { MAX_DEPTH, MAX_ENTRY_BYTES, MAX_ENTRIES_PER_CALL, MAX_BYTES_PER_CALL } = addon;
const BINARY_MARKER = 0;
const MAX_TOKEN_COUNT = 2 ** 32 - 1;
const ENTRY_OPTION_NAMES = ["id", "tokens", "pinned", "binary"];
const LONE_SURROGATE = /\p{Surrogate}/gu;

/** The options of an {@link Entry}. */
export interface EntryOptions {
  /** Makes appending the entry idempotent within its session. */
  id?: string | null | undefined;
  /** Replaces the estimate that windows use. */
  tokens?: number | null | undefined;
  /** Every window includes a pinned entry. */
  pinned?: boolean | undefined;
  /** The body is any bytes, which `items` returns as a Buffer. They are stored after a NUL byte. */
  binary?: boolean | undefined;
}

/** An entry with options. Its `body` is encoded as any other entry is. */
export class Entry<Item = unknown> {
  readonly body: Item | string | Uint8Array;
  readonly id: string | undefined;
  readonly tokens: number | undefined;
  readonly pinned: boolean;
  readonly binary: boolean;

  constructor(body: Item | string | Uint8Array, options: EntryOptions = {}) {
    checkOptionNames(options, ENTRY_OPTION_NAMES);
    this.body = body;
    this.id = options.id ?? undefined;
    this.tokens = options.tokens ?? undefined;
    this.pinned = options.pinned ?? false;
    this.binary = options.binary ?? false;
    checkType("id", this.id ?? "", "string");
    checkType("tokens", this.tokens ?? 0, "number");
    checkType("pinned", this.pinned, "boolean");
    checkType("binary", this.binary, "boolean");
    const { tokens = 0 } = this;
    if (!Number.isInteger(tokens) || tokens < 0 || tokens > MAX_TOKEN_COUNT) {
      throw new RangeError(`tokens=${tokens} must be an integer from 0 to ${MAX_TOKEN_COUNT}`);
    }
    if (this.binary && !types.isUint8Array(body)) {
      throw new TypeError("the body of a binary Entry must be a Uint8Array");
    }
  }
}

/** Also true for an `Entry` of another installed copy of this package, of any release. */
function isEntry(value: unknown): value is Entry {
  return (
    value instanceof Entry ||
    ((value as object | null)?.constructor?.name === "Entry" &&
      ["body", ...ENTRY_OPTION_NAMES].every((name) => Object.hasOwn(value as object, name)))
  );
}

/** A string or a Uint8Array is JSON text, which is stored as it is. Anything else is serialized. */
export type NewEntry<Item = unknown> = Item | string | Uint8Array | Entry<Item>;

type EncodedEntry = string | Uint8Array | (EntryOptions & { body: string | Uint8Array });

function describeType(value: unknown): string {
  return value === null ? "null" : Array.isArray(value) ? "an array" : typeof value;
}

export function checkType(parameter: string, value: unknown, expectedType: string): void {
  if (types.isPromise(value)) {
    throw new TypeError(`${parameter} is a promise: await it`);
  }
  if (describeType(value) !== expectedType) {
    const article = expectedType === "object" ? "an" : "a";
    throw new TypeError(
      `${parameter} must be ${article} ${expectedType}, not ${describeType(value)}`,
    );
  }
}

/** Rejects an unknown name, since a misspelt `owner` or `expected` would drop a safeguard. */
export function checkOptionNames(options: object, names: readonly string[]): void {
  checkType("options", options, "object");
  for (const name of Object.keys(options)) {
    if (!names.includes(name)) {
      throw new TypeError(`unknown option ${JSON.stringify(name)}: expected ${names.join(", ")}`);
    }
  }
}

function encodeNumber(value: number): string {
  if (!Number.isFinite(value)) {
    throw new InvalidError(`a value holds ${value}, which JSON cannot represent`);
  }
  // Python writes these with an exponent of at least two digits.
  const isSmall = value !== 0 && Math.abs(value) < 1e-4;
  return isSmall ? value.toExponential().replace(/-(\d)$/, "-0$1") : String(value);
}

function checkLength(text: string): string {
  if (text.length > MAX_ENTRY_BYTES) {
    throw new InvalidError("a value is larger than the limit of 64 MiB");
  }
  return text;
}

function encodeElements(elements: Iterable<unknown>, depth: number): string {
  let text = "";
  for (const element of elements) {
    text = checkLength(`${text}${text && ","}${encodeValue(element, depth) ?? "null"}`);
  }
  return `[${text}]`;
}

function encodeMembers(members: Iterable<[unknown, unknown]>, depth: number): string {
  let text = "";
  for (const [key, member] of members) {
    if (typeof key !== "string" && typeof key !== "number") {
      throw new TypeError(`cannot serialize a Map with a key of type ${typeof key} as JSON`);
    }
    const encoded = encodeValue(member, depth);
    if (encoded !== undefined) {
      text = checkLength(`${text}${text && ","}${JSON.stringify(String(key))}:${encoded}`);
    }
  }
  return `{${text}}`;
}

function encodeObject(value: object, depth: number): string | undefined {
  if (depth >= MAX_DEPTH) {
    throw new InvalidError(`a value is nested deeper than ${MAX_DEPTH} levels, or contains itself`);
  }
  if (Array.isArray(value) || types.isSet(value)) {
    return encodeElements(value as Iterable<unknown>, depth + 1);
  }
  return encodeMembers(types.isMap(value) ? value : Object.entries(value), depth + 1);
}

/** As `JSON.stringify`, but it keeps what that would write as null or `{}`, or else throws. */
function encodeValue(value: unknown, depth: number, isConverted = false): string | undefined {
  if (typeof value === "number") {
    return encodeNumber(value);
  }
  if (typeof value === "bigint") {
    throw new TypeError("cannot serialize a bigint as JSON: pass JSON.rawJSON(String(value))");
  }
  if (typeof value !== "object" || value === null) {
    return JSON.stringify(typeof value === "string" ? checkLength(value) : value);
  }
  const prototype: unknown = Object.getPrototypeOf(value);
  if (prototype !== Object.prototype && prototype !== Array.prototype) {
    if (types.isUint8Array(value) || types.isArrayBuffer(value)) {
      return `"${(types.isUint8Array(value) ? value : new Uint8Array(value)).toBase64()}"`;
    }
    if (types.isTypedArray(value)) {
      return encodeElements(value, depth + 1);
    }
    if (types.isBoxedPrimitive(value)) {
      return encodeValue(value.valueOf(), depth);
    }
    if (types.isPromise(value)) {
      throw new TypeError("cannot serialize a Promise as JSON: await it");
    }
    if (JSON.isRawJSON(value)) {
      return JSON.stringify(value);
    }
  }
  if (!isConverted && "toJSON" in value && typeof value.toJSON === "function") {
    return encodeValue((value.toJSON as () => unknown)(), depth, true);
  }
  return encodeObject(value, depth);
}

/** The JSON text of a value, as an entry stores it. A string becomes a JSON string. */
export function encodeJson(value: unknown): string {
  const text = encodeValue(value, 0);
  if (text === undefined) {
    throw new TypeError(`cannot serialize a value of type ${typeof value} as JSON`);
  }
  return text;
}

/** A string or a Uint8Array is already JSON text. */
export function encodeBody(body: unknown): string | Uint8Array {
  if (typeof body !== "string") {
    return types.isUint8Array(body) ? body : encodeJson(body);
  }
  const escapeSurrogate = (surrogate: string): string => JSON.stringify(surrogate).slice(1, -1);
  return body.isWellFormed() ? body : body.replace(LONE_SURROGATE, escapeSurrogate);
}

/** The native argument for `entries`, which it consumes only up to the limits of one call. */
export function encodeEntries(entries: Iterable<unknown>): { encodedEntries: EncodedEntry[] } {
  const isIterable = typeof entries === "object" && entries?.[Symbol.iterator] !== undefined;
  if (!isIterable || ArrayBuffer.isView(entries) || types.isMap(entries)) {
    throw new TypeError("entries must be an array or another iterable of entries, not one entry");
  }
  const encodedEntries: EncodedEntry[] = [];
  let totalLength = 0;
  for (const entry of entries) {
    const hasOptions = isEntry(entry);
    const body = encodeBody(hasOptions ? entry.body : entry);
    if (hasOptions) {
      const { id, tokens, pinned, binary } = entry;
      encodedEntries.push({ body, id, tokens, pinned, binary });
    } else {
      encodedEntries.push(body);
    }
    totalLength += body.length;
    if (encodedEntries.length > MAX_ENTRIES_PER_CALL || totalLength > MAX_BYTES_PER_CALL) {
      bridge.checkCallSize(encodedEntries.length, totalLength);
    }
  }
  return { encodedEntries };
}

/** Decodes the exact bytes of an entry: its JSON, or the data of a binary entry as a Buffer. */
export function decodeEntry(body: Uint8Array): unknown {
  const buffer = Buffer.from(body.buffer, body.byteOffset, body.length);
  return decodeBody(body[0] === BINARY_MARKER ? Buffer.from(body.subarray(1)) : buffer.toString());
}

// Loads the addon, gives it its hooks, and waits for the calls that it runs.

import { createRequire } from "node:module";
import { MessageChannel } from "node:worker_threads";

import * as errors from "./errors.ts";
import type { Cursor } from "./results.ts";
import { copyTemplates, decodeBody, deleteTemplates, storeTemplate } from "./templates.ts";

declare const HANDLE_BRAND: unique symbol;

/** A client, a session or another native receiver of calls. */
export interface Handle {
  readonly [HANDLE_BRAND]: true;
}

type Variables = Record<string, string>;

/** See `src/bridge.rs`. `values` alternates the names and the values of arguments. */
interface Bridge {
  createClient(optionsJson: string, isShared: boolean): Handle;
  createCacheClient(redisUrl: string, variables: Variables): Handle;
  deriveHandle(client: Handle, values: unknown[]): Handle;
  isClientOpen(handle: Handle): boolean;
  releaseHandle(handle: Handle): void;
  startCall(token: number, handle: Handle, name: string, values: unknown[]): void;
  takeResult(token: number): unknown;
  cancelCall(token: number): void;
  runSyncCall(handle: Handle, name: string, values: unknown[]): unknown;
  takeReleasedIds(): Uint32Array;
  getAttachmentId(session: Handle): number | null;
  createAttachmentId(session: Handle, cursorJson: string, sizeBytes: number): number | null;
  flushAllClients(): void;
  checkCallSize(entryCount: number, byteCount: number): void;
  getTtlBounds(variables: Variables): [min: number, max: number];
  calculateTtl(variables: Variables, values: unknown[]): number;
}

interface Addon {
  Bridge: new (hooks: object) => Bridge;
  VERSION: string;
  MAX_DEPTH: number;
  MAX_ENTRY_BYTES: number;
  MAX_ENTRIES_PER_CALL: number;
  MAX_BYTES_PER_CALL: number;
}

const TEMPLATES_RELEASED_EVENT = 0;
const MAX_TOKEN = 2 ** 30;
/** A snake_case parameter name in a message, outside a quoted value or a path. */
const PARAMETER_NAME = /"(?:[^"\\]|\\.)*"|(?<=^| )[a-z]+(?:_[a-z]+)+(?==| must| or |$)/g;

export const addon = createRequire(import.meta.url)("./agemem.node") as Addon;

export function toCamelCase(name: string): string {
  return name.replace(/_(.)/g, (_, initial: string) => initial.toUpperCase());
}

export function emitWarning(message: string): void {
  process.emitWarning(message, "AgememWarning");
}

function createError(className: string, message: string, currentJson: string | null): Error {
  const renameParameters = (): string =>
    message.replace(PARAMETER_NAME, (name) => (name.startsWith('"') ? name : toCamelCase(name)));
  switch (className) {
    case "TypeError":
      return new TypeError(renameParameters());
    case "RangeError":
      return new RangeError(renameParameters());
    case "InvalidError":
      return new errors.InvalidError(renameParameters());
    case "ConflictError":
      return new errors.ConflictError(message, JSON.parse(currentJson ?? "") as Cursor | number);
    default: {
      const errorClass = Reflect.get(errors, className) as typeof errors.InternalError | undefined;
      return new (errorClass ?? errors.InternalError)(message);
    }
  }
}

function splitBuffer(buffer: Buffer, lengths: Uint32Array): Buffer[] {
  const parts: Buffer[] = [];
  let offset = 0;
  for (const length of lengths) {
    parts.push(buffer.subarray(offset, (offset += length)));
  }
  return parts;
}

/** The function that resumes each call in progress, by token. */
const pendingCalls = new Map<number, () => void>();
let lastToken = 0;
// The first port is referenced while a call is in progress, which keeps the event loop alive.
const keepAliveChannel = new MessageChannel();

function resumeCall(token: number): void {
  pendingCalls.get(token)?.();
  if (pendingCalls.delete(token) && pendingCalls.size === 0) {
    keepAliveChannel.port1.unref();
  }
}

function handleEvent(event: number): void {
  if (event === TEMPLATES_RELEASED_EVENT) {
    deleteTemplates(bridge.takeReleasedIds());
  } else {
    resumeCall(event);
  }
}

export const bridge = new addon.Bridge({
  handleEvent,
  createError,
  emitWarning,
  splitBuffer,
  copyTemplates,
  parseJson: decodeBody,
  readVariable: (name: string) => process.env[name] ?? null,
  decodeBodies: (bodies: (string | Buffer)[]) => bodies.map(decodeBody),
  storeTemplate: (id: number, body: string | Buffer) => storeTemplate(id, body, addon.MAX_DEPTH),
});

process.once("exit", () => {
  bridge.flushAllClients();
});

/** Runs the call `name` of the client's table. An abort cancels it, and rejects with the reason. */
export async function runNativeCall(
  handle: Handle,
  name: string,
  values: unknown[],
  signal: AbortSignal | undefined,
): Promise<unknown> {
  signal?.throwIfAborted();
  do {
    lastToken = (lastToken % MAX_TOKEN) + 1;
  } while (pendingCalls.has(lastToken));
  const token = lastToken;
  bridge.startCall(token, handle, name, values);

  const { promise, resolve } = Promise.withResolvers<void>();
  if (pendingCalls.set(token, resolve).size === 1) {
    keepAliveChannel.port1.ref();
  }
  if (signal === undefined) {
    await promise;
    return bridge.takeResult(token);
  }
  let isCancelled = false;
  const cancelCall = (): void => {
    isCancelled = pendingCalls.has(token);
    if (isCancelled) {
      bridge.cancelCall(token);
      resumeCall(token);
    }
  };
  signal.addEventListener("abort", cancelCall);
  await promise;
  signal.removeEventListener("abort", cancelCall);
  if (isCancelled) {
    throw signal.reason;
  }
  return bridge.takeResult(token);
}

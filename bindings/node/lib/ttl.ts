// The TTL functions. They need no Postgres, their values are not durable, and their keys have no prefix.

import { convertReport, listArguments, runCall } from "./calls.ts";
import { InvalidError } from "./errors.ts";
import { bridge, type Handle } from "./native.ts";
import type { CallOptions } from "./options.ts";
import type { Health, MemoryType, TtlExtension } from "./results.ts";

const POLICY_VARIABLES = [
  "REDIS_TTL_ENABLED",
  "BASE_TTL_SECONDS",
  "MIN_TTL_SECONDS",
  "MAX_TTL_SECONDS",
  "IMPORTANCE_MULTIPLIER",
  "ACCESS_BONUS_MULTIPLIER",
  "DECAY_AWARE_TTL",
];

/** The inputs of the TTL formula. */
export interface TTLParams {
  /** From 0 to 1. */
  importance: number;
  accessCount?: number | undefined;
  ageInDays?: number | undefined;
  /** `episodic` by default. */
  type?: MemoryType | undefined;
  /** 7 by default. */
  halfLifeDays?: number | undefined;
}

export interface SetMemoryParams extends TTLParams, CallOptions {
  key: string;
  value: string | Uint8Array;
}

export interface SetMemoryResult {
  /** False if the value is archival, holds a credential, or does not fit a full server. */
  success: boolean;
  key: string;
  /** In seconds; 0 without `success`. */
  ttl: number;
  expiresAt: Date;
}

export interface GetMemoryParams extends CallOptions {
  key: string;
}

export interface ExtendTTLParams extends CallOptions {
  key: string;
  accessCount: number;
  importance: number;
  type?: MemoryType | undefined;
}

export interface ExtendTTLResult {
  /** False if the key holds no value. Both TTLs are then 0. */
  success: boolean;
  key: string;
  /** In seconds, after the extension. */
  newTTL: number;
  /** In seconds, before the extension. */
  remainingTTL: number;
}

/** The memories in Redis, and their events since it started. */
export interface CacheHealth {
  totalKeys: number;
  /** The mean remaining TTL in seconds. */
  avgTTL: number;
  hitRate: number;
  missRate: number;
  expiredCount: number;
  evictedCount: number;
  /** In bytes. */
  memoryUsage: number;
}

/** These functions have the parameter names of their specification. */
function renameParameters({ accessCount, ageInDays, ...others }: TTLParams): object & CallOptions {
  const renamed = { accesses: accessCount, ageDays: ageInDays };
  return { ...others, ...renamed } as CallOptions;
}

function readPolicyVariables(): Record<string, string> {
  return Object.fromEntries(POLICY_VARIABLES.map((name) => [name, process.env[name] ?? ""]));
}

const ttlBounds = bridge.getTtlBounds(readPolicyVariables());

/** The lower bound of {@link calculateTTL}, by the environment when the package was loaded. */
export const MIN_TTL_SECONDS: number = ttlBounds[0];

/** The upper bound of {@link calculateTTL}, by the environment when the package was loaded. */
export const MAX_TTL_SECONDS: number = ttlBounds[1];

let cacheClient: { settings: string; handle: Handle } | undefined;

/** One client for the current values of `REDIS_URL` and the policy variables. */
function getCacheHandle(): Handle {
  const [url, variables] = [process.env["REDIS_URL"], readPolicyVariables()];
  if (url === undefined || url === "") {
    throw new InvalidError("the environment variable REDIS_URL is not set");
  }
  const settings = JSON.stringify([url, variables]);
  if (cacheClient?.settings !== settings) {
    const handle = bridge.createCacheClient(url, variables);
    if (cacheClient !== undefined) {
      bridge.releaseHandle(cacheClient.handle);
    }
    cacheClient = { settings, handle };
  }
  return cacheClient.handle;
}

/** The TTL in seconds, without jitter, by this process's environment. It is 0 for `archival`. */
export function calculateTTL(params: TTLParams): number {
  return bridge.calculateTtl(readPolicyVariables(), listArguments(renameParameters(params)));
}

/** Stores a value in Redis, by this process's TTL variables if any is set, or else the server's. */
export async function setMemoryWithTTL(params: SetMemoryParams): Promise<SetMemoryResult> {
  type Expiry = { ttl: number; expiresAt: Date } | null;
  const expiry = await runCall<Expiry>(getCacheHandle(), "set_value", {}, renameParameters(params));
  const { ttl, expiresAt } = expiry ?? { ttl: 0, expiresAt: new Date() };
  return { success: expiry !== null, key: params.key, ttl, expiresAt };
}

/** Reads a value of {@link setMemoryWithTTL}, or null. It counts as an access. */
export async function getMemoryBytes(params: GetMemoryParams): Promise<Buffer | null> {
  return await runCall(getCacheHandle(), "get_value", {}, params);
}

/** As {@link getMemoryBytes}, decoded as UTF-8. */
export async function getMemory(params: GetMemoryParams): Promise<string | null> {
  return (await getMemoryBytes(params))?.toString() ?? null;
}

/** Extends the TTL of a value as an access does. It never shortens it. */
export async function extendTTL(params: ExtendTTLParams): Promise<ExtendTTLResult> {
  const extension = await runCall<TtlExtension | null>(
    getCacheHandle(),
    "extend_ttl",
    {},
    renameParameters(params),
  );
  const { ttl, remaining } = extension ?? { ttl: 0, remaining: 0 };
  return { success: extension !== null, key: params.key, newTTL: ttl, remainingTTL: remaining };
}

/** The main figures of the module's health report. */
export async function getCacheHealth(options: CallOptions = {}): Promise<CacheHealth> {
  const health = convertReport(await runCall(getCacheHandle(), "health", {}, options)) as Health;
  return {
    totalKeys: health.totalKeys,
    avgTTL: health.avgTtl,
    hitRate: health.hitRate,
    missRate: health.missRate,
    expiredCount: health.expired,
    evictedCount: health.evicted,
    memoryUsage: health.memoryBytes,
  };
}

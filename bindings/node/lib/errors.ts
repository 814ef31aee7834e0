// Errors. An argument of the wrong type or sign throws TypeError or RangeError instead.

import type { Cursor } from "./results.ts";

/** The `code` of each subclass of {@link AgememError}. */
export type ErrorCode =
  | "AGEMEM_INVALID"
  | "AGEMEM_CONFLICT"
  | "AGEMEM_ID_REUSED"
  | "AGEMEM_HISTORY_GONE"
  | "AGEMEM_NOT_FOUND"
  | "AGEMEM_OWNER_MISMATCH"
  | "AGEMEM_UNAVAILABLE"
  | "AGEMEM_OUTCOME_UNKNOWN"
  | "AGEMEM_OVERLOADED"
  | "AGEMEM_DATABASE"
  | "AGEMEM_LOADER"
  | "AGEMEM_INTERNAL";

/** Any failure of a call. Only after {@link OutcomeUnknownError} may a failed write be stored. */
export abstract class AgememError extends Error {
  abstract readonly code: ErrorCode;

  override get name(): string {
    return this.constructor.name;
  }
}

/** An argument or an option is not valid. */
export class InvalidError extends AgememError {
  readonly code = "AGEMEM_INVALID";
}

/** The session, row or memory has changed. */
export class ConflictError extends AgememError {
  readonly code = "AGEMEM_CONFLICT";
  /** The session's cursor, or the version of the row or memory. */
  readonly current: Cursor | number;

  constructor(message: string, current: Cursor | number) {
    super(message);
    this.current = current;
  }
}

/** An entry's id is already stored with other content. */
export class IdReusedError extends AgememError {
  readonly code = "AGEMEM_ID_REUSED";
}

/** The history at the cursor was rewritten or erased. */
export class HistoryGoneError extends AgememError {
  readonly code = "AGEMEM_HISTORY_GONE";
}

/** There is no memory with this id. */
export class NotFoundError extends AgememError {
  readonly code = "AGEMEM_NOT_FOUND";
}

/** The session or memory is outside the scope of the owner, or the call spans owners. */
export class OwnerMismatchError extends AgememError {
  readonly code = "AGEMEM_OWNER_MISMATCH";
}

/** Postgres cannot be reached or timed out, or Redis for a call about the cache itself. */
export class UnavailableError extends AgememError {
  readonly code = "AGEMEM_UNAVAILABLE";
}

/** The connection to Postgres failed during a write, which may or may not be stored. */
export class OutcomeUnknownError extends AgememError {
  readonly code = "AGEMEM_OUTCOME_UNKNOWN";
}

/** Too many calls already wait for Postgres. */
export class OverloadedError extends AgememError {
  readonly code = "AGEMEM_OVERLOADED";
}

/** Postgres rejected the call. */
export class DatabaseError extends AgememError {
  readonly code = "AGEMEM_DATABASE";
}

/** The loader of another caller, which this one waited for, failed. */
export class LoaderError extends AgememError {
  readonly code = "AGEMEM_LOADER";
}

/** A bug in agemem. */
export class InternalError extends AgememError {
  readonly code = "AGEMEM_INTERNAL";
}

// Running the loader of `getOrLoad` under the ticket that the native client has issued.

import { runCall } from "./calls.ts";
import { bridge, type Handle } from "./native.ts";
import type { Loader } from "./options.ts";
import type { Loaded } from "./results.ts";
import { describeError } from "./session.ts";

/** Reports a failure to the callers that wait for this load. */
async function completeLoad(ticket: Handle, loader: Loader): Promise<Loaded> {
  try {
    return await runCall<Loaded>(ticket, "complete_load", { value: await loader() });
  } catch (error) {
    bridge.runSyncCall(ticket, "fail_load", ["cause", describeError(error)]);
    throw error;
  } finally {
    bridge.releaseHandle(ticket);
  }
}

/** With a `cached` value to return, the loader runs in the background. */
export async function runLoader(
  ticket: Handle,
  loader: Loader,
  cached: Loaded | null,
  signal: AbortSignal | undefined,
): Promise<Loaded> {
  const load = completeLoad(ticket, loader);
  // The native client logs the failure of a refresh, which no caller receives.
  load.catch(() => undefined);
  if (cached !== null || !signal) {
    return cached ?? (await load);
  }
  signal.throwIfAborted();
  const { promise: aborted, reject } = Promise.withResolvers<never>();
  const rejectWithReason = (): void => {
    reject(signal.reason);
  };
  signal.addEventListener("abort", rejectWithReason);
  try {
    return await Promise.race([load, aborted]);
  } finally {
    signal.removeEventListener("abort", rejectWithReason);
  }
}

// The OpenAI Agents SDK, loaded on first use.

import { createRequire } from "node:module";

import type * as sdk from "@openai/agents";

/**
 * The copy that the application has loaded. Importing a second copy, which has another module
 * format, would install its default trace exporter.
 */
export async function loadSdk(): Promise<typeof sdk> {
  const require = createRequire(import.meta.url);
  const loaded = require.cache[require.resolve("@openai/agents")]?.exports as
    typeof sdk | undefined;
  return loaded ?? (await import("@openai/agents"));
}

// OpenTelemetry spans, if the application has registered a tracer provider.

import { addon } from "./native.ts";

interface Span {
  setAttribute(name: string, value: string): unknown;
  setStatus(status: { code: number }): unknown;
  end(): void;
}

interface TracerProvider {
  getTracer(name: string, version: string): { startSpan(name: string, options: object): Span };
}

/** Where every 1.x release of `@opentelemetry/api` keeps its registrations. */
const API_KEY = Symbol.for("opentelemetry.js.api.1");
const SPAN_KIND_CLIENT = 2;
const STATUS_CODE_ERROR = 2;

/** A span holds the call's name and status, and never ids, entries or error messages. */
export function startSpan(callName: string): Span | undefined {
  const api = Reflect.get(globalThis, API_KEY) as { trace?: TracerProvider } | undefined;
  return api?.trace?.getTracer("agemem", addon.VERSION).startSpan(`agemem.${callName}`, {
    kind: SPAN_KIND_CLIENT,
    attributes: { "db.system.name": "agemem", "db.operation.name": callName },
  });
}

export function recordFailure(span: Span, error: unknown): void {
  span.setAttribute("error.type", error instanceof Error ? error.name : "_OTHER");
  span.setStatus({ code: STATUS_CODE_ERROR });
}

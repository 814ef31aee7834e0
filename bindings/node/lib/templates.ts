// The decoded form of each entry in the local cache. Every read gets its own objects and arrays
// around the shared strings, so a turn decodes only what is new. `src/templates.rs` owns the ids.

import { InvalidError } from "./errors.ts";

type Container = Record<string | number, unknown>;

/** A plain object without nested containers, a primitive, or one of the classes below. */
type Template = unknown;

// Upper estimates of what V8 allocates.
const OBJECT_BYTES = 64;
const MEMBER_BYTES = 32;
const STRING_BYTES = 24;
const BUFFER_BYTES = 256;
/** V8 stores a string with a character outside Latin-1 in two bytes for each. */
const WIDE_CHARACTER = /[\u0100-\uffff]/;

/** How the Python package stores nested bytes. See `_BYTES_OBJECT` of `agemem._json`. */
const BYTES_OBJECT =
  /\{"(?:\\u005f_agemem_bytes__":|__agemem_bytes__": )"([A-Za-z0-9+/]*={0,2})"\}/g;

/** An array, or an object with nested containers. */
class ContainerTemplate {
  readonly container: Container | unknown[];
  readonly nestedKeys: (string | number)[];

  constructor(container: Container | unknown[], nestedKeys: (string | number)[]) {
    this.container = container;
    this.nestedKeys = nestedKeys;
  }
}

/** A body that every read decodes: binary data, or JSON that holds bytes or is too deep to copy. */
class BodyTemplate {
  readonly body: string | Buffer;

  constructor(body: string | Buffer) {
    this.body = body;
  }
}

const templates: Template[] = [];

function parseWithBytes(text: string): unknown {
  const marker = crypto.randomUUID();
  return JSON.parse(text.replace(BYTES_OBJECT, `"${marker}$1"`), (_, value: unknown) =>
    typeof value === "string" && value.startsWith(marker)
      ? Buffer.from(value.slice(marker.length), "base64")
      : value,
  );
}

/** A string is JSON text, and a buffer is the data of a binary entry. */
export function decodeBody(body: string | Buffer): unknown {
  if (typeof body !== "string") {
    return body;
  }
  try {
    return body.includes("_agemem_bytes__") ? parseWithBytes(body) : JSON.parse(body);
  } catch {
    // The parser's message quotes the text.
    throw new InvalidError("a stored entry is not JSON");
  }
}

function measureString(text: string): number {
  return STRING_BYTES + text.length * (WIDE_CHARACTER.test(text) ? 2 : 1);
}

/** Turns `value` into its template in place, and adds its memory to `usage`, or else Infinity. */
function buildTemplate(value: unknown, levelCount: number, usage: { bytes: number }): Template {
  if (typeof value !== "object" || value === null) {
    usage.bytes += typeof value === "string" ? measureString(value) : 0;
    return value;
  }
  if (levelCount === 0 || value instanceof Uint8Array) {
    usage.bytes = Infinity;
    return null;
  }
  const container = value as Container;
  const nestedKeys: (string | number)[] = [];
  for (const key of Array.isArray(value) ? value.keys() : Object.keys(value)) {
    const member = container[key];
    const template = buildTemplate(member, levelCount - 1, usage);
    usage.bytes += MEMBER_BYTES + (typeof key === "string" ? measureString(key) : 0);
    if (typeof member === "object" && member !== null) {
      container[key] = template;
      nestedKeys.push(key);
    }
  }
  const isFlatObject = nestedKeys.length === 0 && !Array.isArray(value);
  usage.bytes += OBJECT_BYTES * (isFlatObject ? 1 : 3);
  return isFlatObject ? value : new ContainerTemplate(container, nestedKeys.slice());
}

function copyTemplate(template: Template): unknown {
  if (typeof template !== "object" || template === null) {
    return template;
  }
  if (template instanceof ContainerTemplate) {
    const { container, nestedKeys } = template;
    // A spread defines an own `__proto__` member, and the assignment below then finds that member.
    const copy = (Array.isArray(container) ? container.slice() : { ...container }) as Container;
    for (const key of nestedKeys) {
      copy[key] = copyTemplate(copy[key]);
    }
    return copy;
  }
  if (template instanceof BodyTemplate) {
    const { body } = template;
    return typeof body === "string" ? decodeBody(body) : Buffer.from(body);
  }
  return { ...template };
}

/** Returns the approximate memory of the template in bytes. */
export function storeTemplate(id: number, body: string | Buffer, maxDepth: number): number {
  if (typeof body !== "string") {
    templates[id] = new BodyTemplate(body);
    return BUFFER_BYTES + body.length;
  }
  const usage = { bytes: MEMBER_BYTES };
  templates[id] = buildTemplate(decodeBody(body), maxDepth, usage);
  if (usage.bytes === Infinity) {
    templates[id] = new BodyTemplate(body);
    return OBJECT_BYTES + measureString(body);
  }
  return usage.bytes;
}

export function copyTemplates(ids: Uint32Array): unknown[] {
  const items: unknown[] = [];
  for (const id of ids) {
    items.push(copyTemplate(templates[id]));
  }
  return items;
}

/** A session's attachment takes the id of a template, and is not copied. */
export function storeAttachment(id: number, value: unknown): void {
  templates[id] = value;
}

export function readAttachment(id: number): unknown {
  return templates[id];
}

export function deleteTemplates(ids: Uint32Array): void {
  for (const id of ids) {
    templates[id] = undefined;
  }
}

// Iterating over a listing, one page at a time.

import { copyOptions } from "./calls.ts";

/** The validated `pageSize` of an iterator. */
export function getPageSize({ pageSize = 1000 }: { pageSize?: number | undefined }): number {
  if (!Number.isInteger(pageSize) || pageSize < 1) {
    throw new RangeError(`pageSize=${pageSize} must be a positive integer`);
  }
  return pageSize;
}

/** Yields the results of `readPage`, from after the page token `options.after`. */
export async function* iteratePages<Filter extends { after?: string | undefined }, Result>(
  options: Filter & { pageSize?: number | undefined },
  readPage: (filter: Omit<Filter, "pageSize">) => Promise<Result[]>,
  getPageToken: (result: Result) => string,
): AsyncGenerator<Result, void> {
  const { pageSize, ...filter } = copyOptions(options);
  if ("limit" in filter) {
    throw new TypeError("an iterator has no limit: pass pageSize, and leave the loop to stop");
  }
  const limit = getPageSize({ pageSize });
  let after = options.after;
  while (true) {
    const page = await readPage({ ...filter, after, limit });
    if (page.length === 0) {
      return;
    }
    after = getPageToken(page.at(-1) as Result);
    yield* page;
  }
}

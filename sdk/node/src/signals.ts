/** What a watch gives. */

import { Version } from "./fresh.ts";
import { parseRow } from "./row_text.ts";
import type { Columns } from "./rows.ts";

interface OfTable<Type extends string> {
  type: Type;
  /** The name as you spelled it. */
  table: string;
}

interface Keyed {
  /** Each key column's text. Two keys are equal exactly when their texts are. */
  key: string[];
}

/** A change. Each comes once, in the order of version and ordinal. */
interface Event<T> {
  version: Version;
  ordinal: bigint;
  xid: number;
  /** The commit's time, in RFC 3339 with microseconds. */
  time: string;
  /** The row before an update or a delete, if the watch asked for it. */
  old?: T;
}

interface Cause {
  reason: string;
  detail: string;
}

/** Apply them in order, and at each `progress` your copy equals the source. */
export type Signal<T = Columns> =
  /** Replace your copy of the table with the rows that follow. */
  | OfTable<"resync"> & Cause
  /** The columns with their SQL types, before the first row and when they change. */
  | OfTable<"schema"> & { columns: Record<string, string>; key: string[] }
  /** A row of a snapshot. After a `repair`, a row to insert or replace. */
  | OfTable<"row"> & Keyed & { row: T }
  | OfTable<"snapshot_end">
  | OfTable<"insert"> & Event<T> & Keyed & { row: T }
  | OfTable<"update"> & Event<T> & Keyed & { row: T }
  | OfTable<"delete"> & Event<T> & Keyed
  | OfTable<"truncate"> & Event<T>
  /** All that was asked for now equals the source. To resume, pass `cursor` as `after`. */
  | { type: "progress"; version: Version; cursor: string }
  /** With `patch`: for every row that you hold, drop, rename all at once, and add. */
  | OfTable<"alter"> & {
    version: Version;
    drop: string[];
    rename: Record<string, string>;
    add: Columns;
  }
  /** With `patch`: the `row`s and `remove`s up to the next progress mend your copy. */
  | OfTable<"repair"> & Cause & { missed: "nothing" | "updates" | "anything" }
  | OfTable<"remove"> & Keyed;

export function signalOf<T>(record: Record<string, unknown>): Signal<T> {
  if (typeof record.version === "string") record.version = new Version(record.version);
  for (const name of ["row", "old", "add"]) {
    if (name in record) record[name] = parseRow(record[name] as string);
  }
  for (const name of ["columns", "rename"]) {
    if (name in record) record[name] = Object.fromEntries(record[name] as [string, string][]);
  }
  return record as Signal<T>;
}

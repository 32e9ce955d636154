/** One table's rows at one version. */

import { checked } from "./calls.ts";
import { Version } from "./fresh.ts";
import type * as native from "./native.ts";
import { parseRow } from "./row_text.ts";
import { type Key, keyOf, textOf, type Value } from "./values.ts";

/** A row whose type was not given. */
export type Columns = Record<string, unknown>;

/**
 * A table's rows at one version, in key order. It never changes, and each row is a new copy.
 *
 * In a group's read, it has only the rows under the shard key that was asked for.
 */
export class Rows<T = Columns> implements Iterable<T> {
  readonly #rows: native.Rows;
  readonly #version: string;

  /** @internal */
  constructor(rows: native.Rows, version: string) {
    this.#rows = rows;
    this.#version = version;
  }

  /** The source held exactly these rows at that version. */
  get version(): Version {
    return new Version(this.#version);
  }

  get(key: Key): T | undefined {
    const passed = Number.isSafeInteger(key)
      ? key as number
      : Array.isArray(key)
      ? keyOf(key)
      : textOf(key as Value);
    const row = checked(() => this.#rows.get(passed));
    return row === null ? undefined : parseRow(row);
  }

  /** The rows that have this value in `column`, which must be among the table's `indexes`. */
  find(column: keyof T & string, value: Value): T[] {
    return checked(() => this.#rows.find(column, textOf(value))).map(parseRow<T>);
  }

  /** The rows whose leading key columns have these values. */
  prefixed(prefix: Key): T[] {
    return checked(() => this.#rows.prefixed(keyOf(prefix))).map(parseRow<T>);
  }

  /** It counts them. */
  count(): number {
    return this.#rows.count();
  }

  *[Symbol.iterator](): Iterator<T> {
    const batches = this.#rows.batches();
    for (let batch = batches.take(); batch.length > 0; batch = batches.take()) {
      yield* batch.map(parseRow<T>);
    }
  }
}

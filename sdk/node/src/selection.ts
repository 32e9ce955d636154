/** Naming tables, their rows and their columns. */

import { InvalidRequest } from "./errors.ts";
import type * as native from "./native.ts";
import { checkNames, checkPlain } from "./options.ts";
import { type Columns, Rows } from "./rows.ts";
import { type Key, keyOf, textOf, type Value } from "./values.ts";

export interface TableOptions {
  /** For each column, its value or an array of alternatives. Null is NULL. */
  where?: Record<string, Value | null | readonly (Value | null)[]>;
  /** Only the keys whose leading columns have these values. */
  prefix?: Key;
  /** Only these, with the key's and the indexes'. */
  columns?: readonly string[];
  /** The columns that `Rows.find` takes. */
  indexes?: readonly string[];
  /** In a group: the table has no shard key, and every read sees all of it. */
  shared?: boolean;
  /** In a group: the column in which this table has the shard key. */
  shardBy?: string;
}

/** One table from `table`, or several from `tables`. `R` is what a read of it gives. */
export class Selection<R> {
  /** @internal */
  readonly described: object[];
  readonly #isTuple: boolean;

  /** @internal */
  constructor(described: object[], isTuple: boolean) {
    this.described = described;
    this.#isTuple = isTuple;
  }

  /** What a read gives, from what the native part holds. */
  wrap(version: string, held: unknown[]): R {
    const each = held.map((rows) => new Rows(rows as native.Rows, version));
    return (this.#isTuple ? Object.freeze(each) : each[0]) as R;
  }
}

/** A table, spelled as in SQL. `T` is your word for its rows' type: nothing checks it. */
export function table<T = Columns>(name: string, options: TableOptions = {}): Selection<Rows<T>> {
  checkNames(options, ["where", "prefix", "columns", "indexes", "shared", "shardBy"]);
  // A `where` or a `prefix` that is undefined by mistake must not select every row.
  const where = "where" in options ? options.where! : {};
  const { columns = [], indexes = [], shared = false, shardBy } = options;
  const conditions = Object.entries(checkPlain("where", where)).map(([column, values]) => {
    const alternatives = Array.isArray(values) ? values : [values];
    return [column, Array.from(alternatives, (value) => value === null ? null : textOf(value))];
  });
  return new Selection([{
    name,
    conditions: Object.fromEntries(conditions),
    prefix: "prefix" in options ? keyOf(options.prefix as Key) : null,
    columns,
    indexes,
    shared,
    shard_by: shardBy,
  }], false);
}

type ReadOf<S> = S extends Selection<infer R> ? R : Rows;

/** Several tables, which are read as a tuple, always at one version. */
export function tables<const S extends readonly (Selection<unknown> | string)[]>(
  ...each: S
): Selection<{ readonly [I in keyof S]: ReadOf<S[I]> }> {
  return new Selection(each.flatMap((part) => selectionOf(part).described), true);
}

export function selectionOf(
  what: Selection<unknown> | string,
  options: TableOptions = {},
): Selection<unknown> {
  if (typeof what === "string") return table(what, options);
  if (what instanceof Selection && Object.keys(options).length === 0) return what;
  throw new InvalidRequest("give a table's name and its options, or table(...), or tables(...)");
}

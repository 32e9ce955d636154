/**
 * Copies of PostgreSQL tables that know when they are right.
 *
 *     const client = await connect("localhost:7400");
 *     const users = await client.view("users", { indexes: ["email"] });
 *     const now = await users.read(LINEARIZABLE);
 *     now.get(42), now.find("email", "ann@example.com"), now.version;
 */

export type { Abortable } from "./calls.ts";
export type {
  Client,
  ClientOptions,
  GroupOptions,
  RowGroupOptions,
  WatchOptions,
} from "./client.ts";
export { connect } from "./client.ts";
export * from "./errors.ts";
export { forward, type ForwardOptions } from "./forward.ts";
export {
  ANY,
  atLeast,
  type Fresh,
  LINEARIZABLE,
  POSITION_SQL,
  Version,
  within,
  written,
} from "./fresh.ts";
export type { Answer, Group, Range, RangeChange } from "./group.ts";
export type { Loaded, Loader } from "./loader.ts";
export type { Columns, Rows } from "./rows.ts";
export { type Selection, table, type TableOptions, tables } from "./selection.ts";
export type { Signal } from "./signals.ts";
export type { Stream } from "./stream.ts";
export type { Key, Value } from "./values.ts";
export type { View } from "./view.ts";

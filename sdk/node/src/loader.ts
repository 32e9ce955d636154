/** Runs a look-aside loader for a group's misses. */

import { inspect } from "node:util";
import { deserialize, serialize } from "node:v8";
import { wait } from "./calls.ts";
import { Closed } from "./errors.ts";
import type * as native from "./native.ts";

export interface Loaded<T> {
  /** It is kept as `structuredClone` would copy it. */
  value: T;
  /** `pg_current_snapshot()::text`, from the statement that read the value. */
  snapshot: string;
}

/** It is given the key's columns as text, and reads only that key's rows of the group's tables. */
export type Loader<T> = (...key: string[]) => Promise<Loaded<T>>;

export function valueOf<T>(_version: string, held: unknown[]): T {
  return deserialize(held[0] as Uint8Array);
}

async function run(load: native.Load, loader: Loader<unknown>): Promise<void> {
  try {
    const loaded = await loader(...load.key());
    if (typeof loaded?.snapshot !== "string" || !("value" in loaded)) {
      return load.reject("it must return { value, snapshot }, with pg_current_snapshot()::text");
    }
    load.resolve(serialize(loaded.value), loaded.snapshot);
  } catch (error) {
    load.reject(error instanceof Error ? String(error) : inspect(error));
  }
}

export async function runLoads(
  loads: native.Stream<native.Load>,
  loader: Loader<unknown>,
): Promise<void> {
  try {
    while (true) {
      const load = await wait(() => loads.next(), { inBackground: true });
      if (load === null) return;
      run(load, loader);
    }
  } catch (error) {
    if (!(error instanceof Closed)) throw error;
  }
}

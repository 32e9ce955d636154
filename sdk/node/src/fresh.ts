/** Versions, and how fresh a read must be. */

import { InvalidRequest } from "./errors.ts";

const VERSION = /^\s*([0-9a-f]{1,16})-([0-9a-f]{16})\s*$/i;

/** The source's state after some commit. Store it and send it as its string. */
export class Version {
  readonly #history: bigint;
  readonly #lsn: bigint;

  constructor(text: string) {
    const parts = VERSION.exec(text);
    if (parts === null) {
      const fix = "pass the text of an answer's version";
      throw new InvalidRequest(`${JSON.stringify(text)} is not a version: ${fix}`);
    }
    this.#history = BigInt(`0x${parts[1]}`);
    this.#lsn = BigInt(`0x${parts[2]}`);
  }

  /** Whether it has every commit that `other` has. Across a restore, neither covers the other. */
  covers(other: Version): boolean {
    return this.#history === other.#history && this.#lsn >= other.#lsn;
  }

  equals(other: Version): boolean {
    return this.covers(other) && other.covers(this);
  }

  toString(): string {
    return `${this.#history.toString(16)}-${this.#lsn.toString(16).padStart(16, "0")}`;
  }

  toJSON(): string {
    return this.toString();
  }

  /** `<` would compare the texts, which orders versions of different histories. */
  [Symbol.toPrimitive](hint: string): string {
    if (hint === "number") throw new InvalidRequest("compare versions with covers(), not < or >");
    return this.toString();
  }

  [Symbol.for("nodejs.util.inspect.custom")](): string {
    return `Version(${this})`;
  }
}

const NEED: unique symbol = Symbol("fresh");

/** `ANY`, `LINEARIZABLE`, or what `within`, `atLeast` or `written` gives. */
export interface Fresh {
  readonly [NEED]: number | string;
}

/** Whatever version is held. It is consistent, and may be old. */
export const ANY: Fresh = { [NEED]: "any" };

/** Every commit that was visible when the read began. */
export const LINEARIZABLE: Fresh = { [NEED]: "linearizable" };

/** Run it after your COMMIT, on the same connection, and pass its answer to `written`. */
export const POSITION_SQL =
  "SELECT pg_current_wal_insert_lsn() || '@' || extract(epoch FROM pg_postmaster_start_time())";

/** Every commit that was visible this long before the read began. */
export function within(milliseconds: number): Fresh {
  if (typeof milliseconds !== "number" || !(milliseconds >= 0)) {
    throw new InvalidRequest("the age of a read must be a number of milliseconds, zero or more");
  }
  return { [NEED]: milliseconds / 1000 };
}

/** This version or a later one. */
export function atLeast(version: Version | string): Fresh {
  // The text may come from a request, and must not be able to say "any".
  return { [NEED]: new Version(String(version)).toString() };
}

/** Your own commit, after which `POSITION_SQL` gave this position. */
export function written(position: string): Fresh {
  if (typeof position !== "string" || !position.includes("/")) {
    throw new InvalidRequest(`that is not a log position: after your COMMIT, run ${POSITION_SQL}`);
  }
  return { [NEED]: position };
}

export function needOf(fresh: Fresh): number | string {
  const need = fresh?.[NEED];
  if (need === undefined) {
    const kinds = "LINEARIZABLE, within(ms), atLeast(version), written(position) or ANY";
    throw new InvalidRequest(`say how fresh the read must be: ${kinds}`);
  }
  return need;
}

/** JavaScript's values as PostgreSQL's text. */

import { Buffer } from "node:buffer";
import { InvalidRequest } from "./errors.ts";

export type Value = string | number | bigint | boolean | Date | Uint8Array;

/** A key of several columns is an array. */
export type Key = Value | readonly Value[];

export function textOf(value: Value): string {
  switch (typeof value) {
    case "string":
      // It would reach the native part as another string.
      if (!value.isWellFormed()) throw new InvalidRequest("a value has half of a surrogate pair");
      return value;
    case "number":
      if (Number.isInteger(value) && !Number.isSafeInteger(value)) {
        throw new InvalidRequest(`${value} may have lost digits: pass a bigint or a string`);
      }
      return String(value);
    case "bigint":
    case "boolean":
      return String(value);
  }
  if (value instanceof Date && !Number.isNaN(value.getTime())) return value.toISOString();
  if (value instanceof Uint8Array) return `\\x${Buffer.from(value).toString("hex")}`;
  const kind = value === null ? "null" : value === undefined ? "undefined" : "this object";
  const fix = "pass a string, a number, a bigint, a boolean, a valid Date or bytes";
  throw new InvalidRequest(`a key or a column's value cannot be ${kind}: ${fix}`);
}

export function keyOf(key: Key): string[] {
  return Array.isArray(key) ? Array.from(key, textOf) : [textOf(key as Value)];
}

/** Reads the text that `native/row_text.rs` makes of a row. */

import { Buffer } from "node:buffer";

type Convert = (value: never) => unknown;

const CONVERSIONS: Record<string, Convert> = {
  bigint: BigInt,
  number: Number,
  bytes: (text: string) => Buffer.from(text, "hex"),
};

function converted(value: unknown, convert: Convert): unknown {
  if (Array.isArray(value)) return value.map((item) => converted(item, convert));
  return value === null ? null : convert(value as never);
}

export function parseRow<T>(text: string): T {
  const parts = JSON.parse(text);
  const row = parts[0];
  for (let at = 1; at < parts.length; at += 2) {
    row[parts[at]] = converted(row[parts[at]], CONVERSIONS[parts[at + 1]]);
  }
  return row;
}

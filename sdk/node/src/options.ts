/** Checks on options, for callers that have no type checker. */

import { InvalidRequest } from "./errors.ts";

/** A misspelt `where` would otherwise select every row. */
export function checkNames<T extends object>(options: T, known: (keyof T & string)[]): void {
  for (const name of Object.keys(checkPlain("the options", options))) {
    if (!(known as string[]).includes(name)) {
      throw new InvalidRequest(`there is no option "${name}": use ${known.join(", ")}`);
    }
  }
}

/** A Map, a promise or a function would look empty. */
export function checkPlain<T extends object>(name: string, value: T): T {
  if (Object.prototype.toString.call(value) !== "[object Object]") {
    throw new InvalidRequest(`${name} must be a plain object`);
  }
  return value;
}

export function seconds(name: string, milliseconds: number | undefined): number | undefined {
  if (milliseconds === undefined) return undefined;
  if (typeof milliseconds !== "number" || !(milliseconds >= 0)) {
    throw new InvalidRequest(`${name} must be a number of milliseconds, zero or more`);
  }
  // JSON has no infinity.
  return Math.min(milliseconds, Number.MAX_SAFE_INTEGER) / 1000;
}

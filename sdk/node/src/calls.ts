/** Calling the native part: its errors, and waiting in the event loop. */

import * as errors from "./errors.ts";
import { type Call, native } from "./native.ts";

export interface Abortable {
  signal?: AbortSignal;
}

/** The error of the right class, if the native part threw it. */
export function translated(thrown: unknown): unknown {
  if (!(thrown instanceof Error && "watchdKind" in thrown)) return thrown;
  const error = new errors[thrown.watchdKind as keyof typeof errors](thrown.message);
  if (error instanceof errors.NotOwner && "owner" in thrown) {
    error.owner = thrown.owner as string | null;
  }
  return error;
}

export function checked<T>(call: () => T): T {
  try {
    return call();
  } catch (thrown) {
    throw translated(thrown);
  }
}

const waiters = new Map<number, () => void>();
const wakeups = new native.Wakeups((number) => waiters.get(number)?.());
let lastNumber = 0;

// The native threads keep no process alive. This timer does, while a caller waits.
const keepAlive = setInterval(() => {}, 2 ** 30).unref();
let callersWaiting = 0;

/** A call in the background keeps no process alive. */
export async function wait<T>(
  start: () => Call<T>,
  { signal, inBackground = false }: Abortable & { inBackground?: boolean } = {},
): Promise<T> {
  signal?.throwIfAborted();
  const call = checked(start);
  const number = lastNumber = (lastNumber + 1) >>> 0;
  let result = checked(() => call.poll(wakeups, number));
  if (result !== undefined) return result;

  const wake = (): void => waiters.get(number)?.();
  signal?.addEventListener("abort", wake);
  if (!inBackground && callersWaiting++ === 0) keepAlive.ref();
  try {
    while (result === undefined) {
      await new Promise<void>((resolve) => waiters.set(number, resolve));
      signal?.throwIfAborted();
      result = checked(() => call.poll(wakeups, number));
    }
    return result;
  } finally {
    call.cancel();
    waiters.delete(number);
    signal?.removeEventListener("abort", wake);
    if (!inBackground && --callersWaiting === 0) keepAlive.unref();
  }
}

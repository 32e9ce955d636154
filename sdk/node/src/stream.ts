/** Items that are awaited one at a time. */

import { setImmediate } from "node:timers/promises";
import { wait } from "./calls.ts";
import { Closed } from "./errors.ts";
import type * as native from "./native.ts";

/** So that a long snapshot does not keep timers and sockets waiting. */
const ITEMS_PER_TURN = 64;

/** An iterator that waits. An error does not end it: ask again to keep waiting. */
export class Stream<T> implements AsyncIterableIterator<T>, Disposable {
  readonly #stream: native.Stream<never>;
  readonly #convert: (item: never) => T;
  readonly #signal?: AbortSignal;
  #isClosed = false;
  #count = 0;
  /** Calls that overlap are answered in the order in which they were made. */
  #previous: Promise<unknown> = Promise.resolve();

  /** @internal */
  constructor(stream: native.Stream<unknown>, convert: (item: never) => T, signal?: AbortSignal) {
    this.#stream = stream as native.Stream<never>;
    this.#convert = convert;
    this.#signal = signal;
  }

  next(): Promise<IteratorResult<T, undefined>> {
    const take = (): Promise<IteratorResult<T, undefined>> => this.#take();
    return this.#previous = this.#previous.then(take, take);
  }

  /** Ends the iteration, even one that is waiting. */
  close(): void {
    this.#isClosed = true;
    this.#stream.close();
  }

  return(): Promise<IteratorResult<T, undefined>> {
    this.close();
    return Promise.resolve({ done: true, value: undefined });
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  [Symbol.dispose](): void {
    this.close();
  }

  async #take(): Promise<IteratorResult<T, undefined>> {
    if (++this.#count % ITEMS_PER_TURN === 0) await setImmediate();
    try {
      const item = await wait(() => this.#stream.next(), { signal: this.#signal });
      if (item !== null) return { done: false, value: this.#convert(item) };
    } catch (error) {
      if (this.#signal?.aborted) this.close();
      if (!(error instanceof Closed && this.#isClosed)) throw error;
    }
    return { done: true, value: undefined };
  }
}

/** A member of a cache group. */

import { type Abortable, checked, wait } from "./calls.ts";
import { Closed } from "./errors.ts";
import { type Fresh, needOf, Version } from "./fresh.ts";
import type * as native from "./native.ts";
import { Stream } from "./stream.ts";
import { type Key, keyOf } from "./values.ts";

/** A value, and the version of the source that it reflects. */
export interface Answer<T> {
  value: T;
  version: Version;
  /** The fencing token, which rises with each owner of a key. Null if no member had loaded it. */
  epoch: number | null;
}

/** One of a group's ranges. Its bounds have the text of each column of the shard key. */
export type Range = native.Range;

/** A range that this member begins or ceases to serve. */
export interface RangeChange {
  kind: "gained" | "lost";
  range: Range;
}

type Wrap<R> = (version: string, held: unknown[]) => R;

/** This process as a member of a cache group. `R` is what it holds for a shard key. */
export class Group<R> implements AsyncDisposable {
  /** What this member advertises. */
  readonly address: string;
  readonly #group: native.Group;
  readonly #wrap: Wrap<R>;

  /** @internal */
  constructor(group: native.Group, address: string, wrap: Wrap<R>) {
    this.#group = group;
    this.address = address;
    this.#wrap = wrap;
  }

  /** A shard key's rows, if this member owns them. Otherwise it rejects with `NotOwner`. */
  read(key: Key, fresh: Fresh, options?: Abortable): Promise<Answer<R>>;
  /**
   * What `compute` makes of those rows.
   *
   * Ownership is checked again afterwards, and `compute` may then be called again. So leave effects
   * to the caller, under the answer's epoch.
   */
  read<T>(
    key: Key,
    fresh: Fresh,
    compute: (held: R) => T | Promise<T>,
    options?: Abortable,
  ): Promise<Answer<T>>;
  async read(
    key: Key,
    fresh: Fresh,
    compute?: Abortable | ((held: R) => unknown),
    options?: Abortable,
  ): Promise<Answer<unknown>> {
    if (typeof compute !== "function") {
      return this.read(key, fresh, (held) => held, compute ?? options);
    }
    const texts = keyOf(key);
    const need = needOf(fresh);
    while (true) {
      const [version, epoch, ...held] = await wait(() => this.#group.read(texts, need), options);
      const stillServes = (): boolean =>
        epoch === null || checked(() => this.#group.serves(texts, epoch));
      let value;
      try {
        value = await compute(this.#wrap(version, held));
      } catch (error) {
        // A refusal is an answer too, and only an owner may give it.
        if (stillServes()) throw error;
        continue;
      }
      if (stillServes()) return { value, version: new Version(version), epoch };
    }
  }

  /** Waits until this member serves its share of the ranges. */
  async ready(options?: Abortable): Promise<void> {
    await wait(() => this.#group.ready(), options);
  }

  /** For a readiness probe: true from when it first serves its share, until it leaves. */
  isReady(): boolean {
    return checked(() => this.#group.isReady());
  }

  /** The group's ranges in key order. Empty while this member has no session. */
  ranges(): Range[] {
    return checked(() => this.#group.ranges());
  }

  /** The ranges that this member has, and then each that it gains or loses. */
  changes({ signal }: Abortable = {}): Stream<RangeChange> {
    const changeOf = ([kind, range]: [RangeChange["kind"], Range]): RangeChange => ({
      kind,
      range,
    });
    return new Stream(checked(() => this.#group.changes()), changeOf, signal);
  }

  /** Serves each of its ranges until another member has loaded and taken it, and leaves. */
  async leave(options?: Abortable): Promise<void> {
    await wait(() => this.#group.leave(), options);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    try {
      await this.leave();
    } catch (error) {
      // What is closed has nothing to hand over.
      if (!(error instanceof Closed)) throw error;
    }
  }

  /** @internal */
  forwarder(options: object): native.Forwarder {
    return checked(() => this.#group.forwarder(JSON.stringify(options)));
  }
}

/** Tables in memory. */

import { type Abortable, checked, wait } from "./calls.ts";
import { type Fresh, needOf, type Version } from "./fresh.ts";
import type * as native from "./native.ts";
import type { Selection } from "./selection.ts";

/** Tables in memory. Every read equals the source at one version. */
export class View<R> implements Disposable {
  readonly #view: native.View;
  readonly #selection: Selection<R>;
  /** Given again while the view stays at its version, since native objects are slow to make. */
  #latest?: R;

  /** @internal */
  constructor(view: native.View, selection: Selection<R>) {
    this.#view = view;
    this.#selection = selection;
  }

  /** The rows, as fresh as asked. What cannot be proved in time rejects with `Stale`. */
  async read(fresh: Fresh, options?: Abortable): Promise<R> {
    options?.signal?.throwIfAborted();
    const need = needOf(fresh);
    const latest = this.#latest;
    if (latest && checked(() => this.#view.isAtKept(need))) return latest;
    return this.#keep(await wait(() => this.#view.read(need), options));
  }

  /** The rows, once the view has moved on from that version. */
  async changed(since: Version, options?: Abortable): Promise<R> {
    return this.#keep(await wait(() => this.#view.changed(String(since)), options));
  }

  /** Stops following the source. Rows that were read stay usable. */
  close(): void {
    this.#latest = undefined;
    this.#view.close();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  #keep([version, ...held]: native.Snapshot): R {
    this.#view.keep(version);
    return this.#latest = this.#selection.wrap(version, held);
  }
}

/** A connection to a cluster. */

import { type Abortable, checked, wait } from "./calls.ts";
import { InvalidRequest } from "./errors.ts";
import { Version } from "./fresh.ts";
import { Group } from "./group.ts";
import { type Loader, runLoads, valueOf } from "./loader.ts";
import { type Client as NativeClient, type Group as NativeGroup, native } from "./native.ts";
import { checkNames, checkPlain, seconds } from "./options.ts";
import type { Columns, Rows } from "./rows.ts";
import { type Selection, selectionOf, type TableOptions } from "./selection.ts";
import { type Signal, signalOf } from "./signals.ts";
import { Stream } from "./stream.ts";
import { View } from "./view.ts";

export interface ClientOptions extends Abortable {
  /** Milliseconds to wait through start-up, failover and seeding with no headway: 30,000. */
  timeout?: number;
  /** Milliseconds that a read may wait to be proved fresh: 5,000. */
  readTimeout?: number;
  /** Use TLS, and trust the authorities in this PEM file. The default is WATCHD_TLS_CA. */
  tlsCa?: string;
  /** A token's secret, or "file:" and the path of one. The default is WATCHD_TOKEN. */
  token?: string;
  /** For some of the cluster's addresses, the one to dial instead, as behind a tunnel. */
  routes?: Record<string, string>;
}

export interface WatchOptions extends Abortable {
  /** The cursor of a `progress`. Only what came after it is given. */
  after?: string;
  /** Give `alter` and `repair` where a plain watch would resync. */
  patch?: boolean;
  /** Give the old row with each update and delete. */
  old?: boolean;
}

export interface GroupOptions extends Abortable {
  /** The HOST:PORT at which other members reach this process, and no other. */
  advertise: string;
  /** The column that is the shard key. The default is the first of the tables' keys. */
  shardBy?: string;
  /** How many leading key columns make the shard key. */
  shardColumns?: number;
  /** The bytes that this member may hold. The default is no limit, or 64 MiB for look-aside. */
  capacity?: number;
}

export interface RowGroupOptions extends GroupOptions {
  /** Load nothing ahead of need, and cache the rows of the keys that are read. */
  lookAside?: boolean;
}

type Tables = Selection<unknown> | string;

/** Connects to any nodes' HOST:PORT. The default is WATCHD_ENDPOINT, or else 127.0.0.1:7400. */
export async function connect(
  endpoints?: string | readonly string[],
  options: ClientOptions = {},
): Promise<Client> {
  if (endpoints !== undefined && typeof endpoints !== "string" && !Array.isArray(endpoints)) {
    throw new InvalidRequest("the options come second: call connect(undefined, options)");
  }
  checkNames(options, ["timeout", "readTimeout", "tlsCa", "token", "routes", "signal"]);
  const described = JSON.stringify({
    endpoints: Array.isArray(endpoints) ? endpoints.join(",") : endpoints,
    timeout: seconds("timeout", options.timeout),
    read_timeout: seconds("readTimeout", options.readTimeout),
    tls_ca: options.tlsCa,
    token: options.token,
    routes: options.routes ?? {},
  });
  return new Client(await wait(() => native.connect(described), options));
}

/** A connection to a cluster. Neither it nor what it opens keeps the process alive. */
export class Client implements Disposable {
  readonly #client: NativeClient;

  /** @internal */
  constructor(client: NativeClient) {
    this.#client = client;
  }

  /** A version that covers every commit that was visible before this call. */
  async barrier(options?: Abortable): Promise<Version> {
    return new Version(await wait(() => this.#client.barrier(), options));
  }

  /** Keeps a table in memory, and resolves once it is loaded. */
  view<T = Columns>(table: string, options?: TableOptions & Abortable): Promise<View<Rows<T>>>;
  view<R>(tables: Selection<R>, options?: Abortable): Promise<View<R>>;
  async view(what: Tables, options: TableOptions & Abortable = {}): Promise<View<unknown>> {
    const { signal, ...ofTable } = checkPlain("the options", options);
    const selection = selectionOf(what, ofTable);
    const described = JSON.stringify(selection.described);
    return new View(await wait(() => this.#client.view(described), { signal }), selection);
  }

  /** A snapshot of each table and then its changes, or only what came `after` a cursor. */
  watch<T = Columns>(
    what: Selection<Rows<T>> | Tables,
    options: WatchOptions = {},
  ): Stream<Signal<T>> {
    checkNames(options, ["after", "patch", "old", "signal"]);
    const { after, patch = false, old = false, signal } = options;
    const described = JSON.stringify({ tables: selectionOf(what).described, after, patch, old });
    return new Stream(checked(() => this.#client.watch(described)), signalOf<T>, signal);
  }

  /** Joins a cache group, whose ranges are then loaded in the background. */
  group<T = Columns>(
    name: string,
    table: string,
    options: RowGroupOptions,
  ): Promise<Group<Rows<T>>>;
  group<R>(name: string, tables: Selection<R>, options: RowGroupOptions): Promise<Group<R>>;
  async group(name: string, what: Tables, options: RowGroupOptions): Promise<Group<unknown>> {
    const { lookAside = false, ...common } = options ?? {};
    const selection = selectionOf(what);
    const group = await this.#join(name, selection, common, { lookAside, hasLoader: false });
    return new Group(group, options.advertise, (version, held) => selection.wrap(version, held));
  }

  /** Joins a cache group that keeps what your own query returns for each shard key. */
  async lookAsideSql<T>(
    name: string,
    what: Tables,
    loader: Loader<T>,
    options: GroupOptions,
  ): Promise<Group<T>> {
    const kind = { lookAside: true, hasLoader: true };
    const group = await this.#join(name, selectionOf(what), options, kind);
    // Started here and not by a read, so that no loader sees a reader's AsyncLocalStorage.
    runLoads(group.takeLoads()!, loader);
    return new Group(group, options.advertise, valueOf<T>);
  }

  /** This client's metrics, in Prometheus's text format. */
  metrics(): string {
    return checked(() => this.#client.metrics());
  }

  /** Closes its views and watches too. Its groups stop as in a crash, so leave them first. */
  close(): void {
    this.#client.close();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  #join(
    name: string,
    selection: Selection<unknown>,
    options: GroupOptions,
    kind: { lookAside: boolean; hasLoader: boolean },
  ): Promise<NativeGroup> {
    checkNames(options, ["advertise", "shardBy", "shardColumns", "capacity", "signal"]);
    const described = JSON.stringify({
      name,
      tables: selection.described,
      advertise: options.advertise,
      shard_by: options.shardBy,
      shard_columns: options.shardColumns,
      capacity: options.capacity,
      look_aside: kind.lookAside,
      has_loader: kind.hasLoader,
    });
    return wait(() => this.#client.group(described), options);
  }
}

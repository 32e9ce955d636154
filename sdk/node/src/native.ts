/** The types of `watchd.node`, which is built from `../native`. Options cross as JSON. */

import { createRequire } from "node:module";

/** An age in seconds, or the text of any other freshness. */
export type Fresh = number | string;

export interface Call<T> {
  poll(wakeups: object, number: number): T | undefined;
  cancel(): void;
}

/** Each row is the text that `parseRow` reads. */
export interface Rows {
  get(key: number | string | string[]): string | null;
  find(column: string, value: string): string[];
  prefixed(prefix: string[]): string[];
  count(): number;
  batches(): { take(): string[] };
}

export interface Stream<T> {
  next(): Call<T | null>;
  close(): void;
}

export interface Client {
  barrier(): Call<string>;
  view(tables: string): Call<View>;
  group(options: string): Call<Group>;
  watch(options: string): Stream<Record<string, unknown>>;
  metrics(): string;
  close(): void;
}

export type Snapshot = [version: string, ...tables: Rows[]];

export interface View {
  read(fresh: Fresh): Call<Snapshot>;
  keep(version: string): void;
  isAtKept(fresh: Fresh): boolean;
  changed(version: string): Call<Snapshot>;
  close(): void;
}

export interface Range {
  start: string[];
  end: string[] | null;
  owner: string | null;
  epoch: number;
}

export interface Group {
  takeLoads(): Stream<Load> | null;
  read(
    key: string[],
    fresh: Fresh,
  ): Call<[version: string, epoch: number | null, ...held: unknown[]]>;
  serves(key: string[], epoch: number): boolean;
  isReady(): boolean;
  ready(): Call<null>;
  ranges(): Range[];
  changes(): Stream<["gained" | "lost", Range]>;
  forwarder(options: string): Forwarder;
  leave(): Call<null>;
}

export interface Load {
  key(): string[];
  resolve(value: Uint8Array, snapshot: string): void;
  reject(message: string): void;
}

export interface ResponseHead {
  status: number;
  headers: [string, string][];
}

export interface Forwarder {
  deliver(head: string, body: Uint8Array): Stream<"local" | ResponseHead | Uint8Array>;
}

export const native: {
  connect(options: string): Call<Client>;
  Wakeups: new (woken: (number: number) => void) => object;
} = createRequire(import.meta.url)("../watchd.node");

// Prints the reads a second from a view and from Redis. The `languages` benchmark runs it.

import process from "node:process";
import { createClient } from "redis";
import { connect, within } from "watchd";

const [endpoint, redis, rows, seconds] = process.argv.slice(2);
const FRESH = within(1000);
const BATCH = 100;
/** A prime, so that the ids cover the table in no useful order. */
const STRIDE = 7919;

async function rate(read: (id: number) => Promise<number | undefined>): Promise<number> {
  const began = performance.now();
  let count = 0;
  while (performance.now() - began < Number(seconds) * 1000) {
    for (const end = count + BATCH; count < end; count++) {
      // Row 1 is the one that the benchmark keeps changing.
      const id = 2 + count * STRIDE % (Number(rows) - 1);
      if (await read(id) !== id % 1000) throw new Error(`the value of ${id} is wrong`);
    }
  }
  return count * 1000 / (performance.now() - began);
}

const view = await (await connect(endpoint)).view<{ n: number }>("t");
const ours = await rate(async (id) => (await view.read(FRESH)).get(id)?.n);
view.close();

const peer = await createClient({ url: `redis://${redis}` }).connect();
const theirs = await rate(async (id) => Number(await peer.get(String(id)) ?? NaN));
await peer.close();
console.log(JSON.stringify({ watchd: ours, redis: theirs }));

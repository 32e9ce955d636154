// These tests need a cluster, which `make test` starts for them.

import { readdirSync, readFileSync } from "node:fs";
import process from "node:process";
import { after } from "node:test";
import { setTimeout } from "node:timers/promises";
import pg from "pg";
import { connect } from "watchd";

const postgres = new pg.Client(process.env.WATCHD_TEST_POSTGRES);
await postgres.connect();
after(() => postgres.end());

export const client = await connect();
export const sql = async (text, values) => (await postgres.query(text, values)).rows;

let count = 0;

export async function create(columns, rows) {
  const name = `t${process.pid}_${count++}`;
  await sql(`CREATE TABLE ${name} (${columns}); INSERT INTO ${name} ${rows}`);
  await sql(`ALTER PUBLICATION watchd ADD TABLE ${name}`);
  return name;
}

export function createUsers() {
  const rows = "SELECT n, n % 4, 'u' || n FROM generate_series(1, 40) n";
  return create("id bigint PRIMARY KEY, tenant int, email text", rows);
}

function isStopped(pid) {
  const status = (thread) => readFileSync(`/proc/${pid}/task/${thread}/status`, "utf8");
  const threads = readdirSync(`/proc/${pid}/task`);
  try {
    return threads.every((thread) => status(thread).includes("T (stopped)"));
  } catch {
    // A thread has ended.
    return false;
  }
}

export async function withPausedNodes(work) {
  const pids = process.env.WATCHD_TEST_NODE_PIDS.split(" ").map(Number);
  pids.forEach((pid) => process.kill(pid, "SIGSTOP"));
  try {
    // The other threads run on until the one that takes the signal has been scheduled.
    while (!pids.every(isStopped)) await setTimeout(5);
    await work();
  } finally {
    pids.forEach((pid) => process.kill(pid, "SIGCONT"));
  }
}

export async function join(table, advertise, options) {
  const group = await client.group(table, table, { advertise, ...options });
  await group.ready();
  return group;
}

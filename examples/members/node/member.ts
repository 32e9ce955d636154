// A member for `watchd-jepsen run handoff --member`. docs/testing.md has the contract.

import { once } from "node:events";
import { createServer } from "node:http";
import process from "node:process";
import * as watchd from "watchd";

type Row = { id: bigint; stamp: bigint; pad: string };

const { MEMBER_NAME: advertise = "", MEMBER_LISTEN = "", MEMBER_ROUTES = "{}" } = process.env;
const terminated = once(process, "SIGTERM");

const routes = JSON.parse(MEMBER_ROUTES);
const client = await watchd.connect(undefined, { readTimeout: 2000, routes });
const tables = watchd.tables(...["t0", "t1", "t2"].map((name) => watchd.table<Row>(name)));
const groups = new Map([
  ["rows", await client.group("rows", tables, { advertise })],
  ["tenants", await client.group("tenants", tables, { advertise, shardBy: "tenant" })],
]);

function parseFresh(text: string): watchd.Fresh {
  if (text === "any") return watchd.ANY;
  if (text === "linearizable") return watchd.LINEARIZABLE;
  return text.endsWith("ms") ? watchd.within(parseInt(text)) : watchd.atLeast(text);
}

/** By hand, since JSON.stringify takes no bigint. */
function toJson({ id, stamp, pad }: Row): string {
  return `{"id":${id},"stamp":${stamp},"pad":${JSON.stringify(pad)}}`;
}

async function answer({ pathname, searchParams: query }: URL): Promise<[number, string]> {
  if (pathname === "/readyz") {
    return [[...groups.values()].every((group) => group.isReady()) ? 200 : 503, ""];
  }
  try {
    const group = groups.get(query.get("group")!)!;
    const fresh = parseFresh(query.get("fresh")!);
    const { value, version, epoch } = await group.read(query.get("key")!, fresh, (held) => {
      const rows = held.map((table) => `[${Array.from(table, toJson)}]`);
      return `"served":${process.hrtime.bigint()},"rows":[${rows}]`;
    });
    return [200, `{"version":"${version}","epoch":${epoch},${value}}`];
  } catch (error) {
    if (!(error instanceof watchd.WatchdError)) throw error;
    return [error instanceof watchd.NotOwner ? 421 : 503, error.message];
  }
}

const [host, port] = MEMBER_LISTEN.split(":");
createServer(async (request, response) => {
  const [status, body] = await answer(new URL(request.url!, "http://member"));
  response.writeHead(status).end(body);
}).listen(Number(port), host);

await terminated;
await Promise.all([...groups.values()].map((group) => group.leave()));
process.exit();

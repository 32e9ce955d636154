// The service of examples/authz, on Express. Any replica takes any request:
//
// GET /tenants/7/check?user=ada&resource=ledger  ->  {"allowed": true, "version": "...", ...}

import { parseArgs } from "node:util";
import process from "node:process";
import express, { type Request, type Response } from "express";
import { connect, forward, table, tables, within } from "watchd";

/** A revocation takes effect within this, or requests fail. */
const FRESH = within(1000);

type Membership = { user_name: string; group_name: string };
type Permission = { resource: string; group_name: string };
type Check = Request<{ tenant: string }>;

const options = { listen: { type: "string", default: "127.0.0.1:8080" } } as const;
const { listen } = parseArgs({ options }).values;

const client = await connect();
const both = tables(
  table<Membership>("memberships", { indexes: ["user_name"] }),
  table<Permission>("permissions", { indexes: ["resource"] }),
);
const access = await client.group("authz", both, { shardBy: "tenant", advertise: listen });

async function check({ params, query }: Check, response: Response): Promise<void> {
  const answer = await access.read(params.tenant, FRESH, ([memberships, permissions]) => {
    const granted = permissions.find("resource", String(query.resource ?? ""));
    return memberships.find("user_name", String(query.user ?? ""))
      .some((membership) => granted.some((it) => it.group_name === membership.group_name));
  });
  response.json({ allowed: answer.value, version: answer.version, epoch: answer.epoch });
}

const app = express();
app.get("/tenants/:tenant/check", forward(access, ({ params }: Check) => params.tenant, check));
app.get("/readyz", (_, response) => response.sendStatus(access.isReady() ? 200 : 503));
const [host, port] = listen.split(":");
const server = app.listen(Number(port), host, (error) => {
  if (error) throw error;
});

// It serves until its tenants have new owners, and only then stops taking requests.
for (const signal of ["SIGTERM", "SIGINT"]) {
  process.once(signal, () => access.leave().finally(() => server.close()));
}

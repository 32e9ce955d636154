import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import express from "express";
import { ANY, forward, LINEARIZABLE, NotOwner, within } from "watchd";
import { client, createUsers, join, sql } from "./support.js";

test("a key that moves during a computation is not answered", async () => {
  const users = await createUsers();
  const first = await join(users, "first:1", { shardBy: "tenant" });
  const changes = first.changes();
  const gained = (await changes.next()).value;
  const before = await first.read(1, LINEARIZABLE, (rows) => rows.count());
  let second;
  const move = async () => {
    second = await join(users, "second:1", { shardBy: "tenant" });
    await first.leave();
  };
  await assert.rejects(first.read(1, ANY, move), NotOwner);
  const after = await second.read(1, LINEARIZABLE);
  assert.deepEqual([before.value, after.value.count()], [10, 10]);
  assert(after.epoch > before.epoch && second.isReady() && !first.isReady());
  assert(second.ranges().every(({ owner }) => owner === "second:1"));
  const rest = [];
  for await (const { kind, range } of changes) rest.push([kind, range.epoch]);
  assert.equal(gained.kind, "gained");
  assert(rest.some(([kind, epoch]) => kind === "lost" && epoch === gained.range.epoch));
});

test("a blocked event loop loses no lease", async () => {
  const users = await createUsers();
  const group = await join(users, "only:1");
  const { epoch } = await group.read(1, ANY);
  await sql(`UPDATE ${users} SET email = 'new'`);
  // Longer than a lease.
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 4000);
  const answer = await group.read(1, within(1000));
  assert.deepEqual([answer.epoch, answer.value.get(1).email], [epoch, "new"]);
});

test("a loader runs once until its row changes", async () => {
  const users = await createUsers();
  let loads = 0;
  const loader = async (key) => {
    loads++;
    if (key === "13") throw new Error("unlucky");
    const query = `SELECT (SELECT email FROM ${users} WHERE id = $1) AS value,
      pg_current_snapshot()::text AS snapshot`;
    return (await sql(query, [key]))[0];
  };
  const group = await client.lookAsideSql(users, users, loader, { advertise: "only:1" });
  await group.ready();
  for (let before = -1; before !== loads;) {
    before = loads;
    assert.equal((await group.read(1, LINEARIZABLE)).value, "u1");
  }
  await sql(`UPDATE ${users} SET email = 'new' WHERE id = 1`);
  assert.equal((await group.read(1, LINEARIZABLE)).value, "new");
  await assert.rejects(group.read(13, ANY), { name: "LoaderFailed", message: /unlucky/ });
});

test("a request follows its key to another member with its body", async (context) => {
  const users = await createUsers();
  const groups = [];
  async function serve() {
    const app = express();
    const server = app.listen(0, "127.0.0.1");
    context.after(() => server.close().closeAllConnections());
    await once(server, "listening");
    const group = await join(users, `127.0.0.1:${server.address().port}`);
    const echo = async ({ params, originalUrl }, response, body) => {
      if (`${body}` === "move" && groups.length === 1) {
        response.set("left-over", "yes");
        await serve();
        await group.leave();
      }
      const { email } = (await group.read(params.key, LINEARIZABLE)).value.get(params.key);
      response.cookie("a", "1").cookie("b", "2");
      response.status(201).send(`${group.address} ${email} ${originalUrl} ${body}`);
    };
    const handler = forward(group, ({ params }) => params.key, echo, { bodyLimit: 10 });
    app.use("/users", express.Router().post("/:key", handler));
    app.post("/parsed/:key", express.text(), handler);
    app.use((error, _request, response, _next) => response.status(500).send(error.message));
    groups.push(group);
  }
  await serve();
  const post = (path, body) =>
    fetch(`http://${groups[0].address}${path}`, { method: "POST", body });

  assert.equal(await (await post("/users/1", "a")).text(), `${groups[0].address} u1 /users/1 a`);
  assert.equal((await post("/users/1", "x".repeat(1 << 20))).status, 413);
  assert.equal((await post("/users/one", "")).status, 400);
  assert.match(await (await post("/parsed/1", "a")).text(), /no body parser/);
  const moved = await post("/users/2?a=%20", "move");
  assert.equal(await moved.text(), `${groups[1].address} u2 /users/2?a=%20 move`);
  const seen = [moved.status, moved.headers.getSetCookie().length, moved.headers.get("left-over")];
  assert.deepEqual(seen, [201, 2, null]);
});

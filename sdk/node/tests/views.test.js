import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { execFileSync } from "node:child_process";
import process from "node:process";
import { test } from "node:test";
import * as watchd from "watchd";
import { client, create, createUsers, sql, withPausedNodes } from "./support.js";

const { ANY, LINEARIZABLE, table } = watchd;

test("each kind of freshness sees its commit", async () => {
  const users = await createUsers();
  const view = await client.view(users);
  const kinds = [
    () => LINEARIZABLE,
    () => watchd.within(0),
    async () => watchd.atLeast(String(await client.barrier())),
    async () => watchd.written(Object.values((await sql(watchd.POSITION_SQL))[0])[0]),
  ];
  for (const [number, fresh] of kinds.entries()) {
    const before = await view.read(ANY);
    await sql(`UPDATE ${users} SET tenant = ${number + 100} WHERE id = 1`);
    const now = await view.read(await fresh());
    assert.equal(now.get(1).tenant, number + 100);
    assert.notEqual(before.get(1).tenant, number + 100);
    assert(now.version.covers(before.version) && !before.version.covers(now.version));
  }
  let now = await view.read(ANY);
  assert.deepEqual([now.get(41), now.count(), [...now].at(-1).id], [undefined, 40, 40n]);
  await sql(`DELETE FROM ${users} WHERE id = 1`);
  while (now.get(1)) now = await view.changed(now.version);
});

test("conditions and indexes follow rows that swap values", async () => {
  const users = await createUsers();
  const others = await createUsers();
  const chosen = table(users, { where: { tenant: [1, null] }, indexes: ["email"] });
  const view = await client.view(watchd.tables(chosen, others));
  await sql(`UPDATE ${users} SET email = 'u' || 6 - id WHERE id IN (1, 5)`);
  await sql(`UPDATE ${users} SET tenant = CASE id WHEN 9 THEN 2 END WHERE id IN (2, 9)`);
  const [now, other] = await view.read(LINEARIZABLE);
  const found = [1, 5, 2, 9].map((n) => now.find("email", `u${n}`).map((row) => row.id));
  assert.deepEqual(found, [[5n], [1n], [2n], []]);
  assert(now.version.equals(other.version));
});

test("no digit is lost", async () => {
  const name = await create(
    `id bigint, at timestamptz, raw bytea, price numeric, doc jsonb, counts int8[], ratio float8[],
     "__proto__" bigint, PRIMARY KEY (id, raw)`,
    `VALUES (9007199254740993, '2024-02-29 03:02:03.456789+02', '\\x00ff', 12345678901234567890.120,
      '{"big": 9007199254740993, "long": 0.12345678901234567890, "fine": 0.10, "text": "\\" 1"}',
      '{{1},{NULL}}', '{NaN,-Infinity,0.1}', '7')`,
  );
  const now = await (await client.view(name)).read(LINEARIZABLE);
  const raw = Buffer.from([0, 255]);
  assert.deepEqual(now.get([9007199254740993n, raw]), {
    id: 9007199254740993n,
    at: "2024-02-29T01:02:03.456789+00:00",
    raw,
    price: "12345678901234567890.120",
    doc: { big: "9007199254740993", long: "0.12345678901234567890", fine: 0.1, text: '" 1' },
    counts: [[1n], [null]],
    ratio: [NaN, -Infinity, 0.1],
    ["__proto__"]: 7n,
  });
  assert.deepEqual(now.prefixed(9007199254740992n), []);
  assert.throws(() => now.prefixed(Number("9007199254740993")), /bigint/);
});

test("a silent cluster fails fresh reads, and a wait can be aborted", async () => {
  const impatient = await watchd.connect(undefined, { readTimeout: 300 });
  const view = await impatient.view(await createUsers());
  await view.read(ANY);
  await withPausedNodes(async () => {
    await assert.rejects(view.read(LINEARIZABLE), watchd.TryAgain);
    await assert.rejects(view.read(watchd.within(100)), watchd.Stale);
    const signal = AbortSignal.timeout(50);
    await assert.rejects(impatient.barrier({ signal }), { name: "TimeoutError" });
    assert.equal((await view.read(ANY)).count(), 40);
  });
  await impatient.barrier();
  impatient.close();
  await assert.rejects(view.read(ANY), watchd.Closed);
});

test("mistakes are named", async () => {
  const users = await createUsers();
  const view = await client.view(users);
  const now = await view.read(ANY);
  await assert.rejects(client.view("absent"), { name: "BadTable", message: /absent/ });
  await assert.rejects(client.view(users, { where: { tenent: 1 } }), /tenent/);
  for (
    const [mistake, message] of [
      [() => client.view(users, { were: { tenant: 1 } }), /were/],
      [() => client.view(users, { where: { tenant: undefined } }), /undefined/],
      [() => client.view(users, { where: new Map([["tenant", 1]]) }), /plain object/],
      [() => client.view(users, { where: undefined }), /plain object/],
      [() => client.view(users, Promise.resolve({})), /plain object/],
      [() => client.view(users, { prefix: undefined }), /undefined/],
      [() => view.read(), /LINEARIZABLE/],
      [() => now.get("one"), /one/],
      [() => now.find("email", "u1"), /index/],
      [() => now.version < now.version, /covers/],
      [() => watchd.atLeast("any"), /not a version/],
    ]
  ) {
    await assert.rejects(async () => await mistake(), { name: "InvalidRequest", message });
  }
  const [old, restored] = ["1-00000000000000ff", "2-0000000000000001"]
    .map((text) => new watchd.Version(text));
  assert(!old.covers(restored) && !restored.covers(old));
});

test("a watch resumes after its cursor, with old rows and alters", async () => {
  const users = await createUsers();
  const selection = table(users, { where: { tenant: 1 } });
  const seen = [];
  for await (const signal of client.watch(selection, { patch: true })) {
    seen.push(signal);
    if (signal.type === "progress") break;
  }
  const types = ["resync", "schema", ...Array(10).fill("row"), "snapshot_end", "progress"];
  assert.deepEqual(seen.map(({ type }) => type), types);
  assert.deepEqual(seen[1].columns, { id: "bigint", tenant: "integer", email: "text" });

  await sql(`UPDATE ${users} SET email = 'new' WHERE id IN (1, 2)`);
  await sql(`ALTER TABLE ${users} ADD age int DEFAULT 7`);
  await client.barrier();
  await sql(`DELETE FROM ${users} WHERE id = 5`);
  const stop = new AbortController();
  const options = { after: seen.at(-1).cursor, patch: true, old: true, signal: stop.signal };
  const changes = [];
  await assert.rejects(async () => {
    for await (const signal of client.watch(selection, options)) {
      if (!["progress", "schema"].includes(signal.type)) changes.push(signal);
      if (signal.type === "delete") stop.abort();
    }
  }, { name: "AbortError" });
  const [update, alter, removal] = changes;
  assert.deepEqual([update.key, update.old.email, update.row.email], [["1"], "u1", "new"]);
  assert.deepEqual([alter.add, removal.key, changes.length], [{ age: 7 }, ["5"], 3]);
});

test("a wait keeps the process alive, and open handles do not", async () => {
  const users = await createUsers();
  const code = `
    import { connect, LINEARIZABLE } from "watchd";
    const client = await connect();
    const view = await client.view("${users}");
    await client.watch("${users}").next();
    const group = await client.lookAsideSql("${users}", "${users}", () => {}, { advertise: "a:1" });
    await group.ready();
    console.log((await view.read(LINEARIZABLE)).get(1).email);`;
  const options = { encoding: "utf8", timeout: 60_000 };
  assert.equal(
    execFileSync(process.execPath, ["--input-type=module", "-e", code], options),
    "u1\n",
  );
});

import asyncio
import ctypes

import pytest
from conftest import eventually

import watchd
from watchd import ANY, LINEARIZABLE


def join(client, table, name, **options):
    group = client.group(table, table, advertise=name, **options)
    group.ready()
    return group


def test_a_key_that_moves_during_a_computation_is_not_answered(client, users):
    first = join(client, users, "first:1", shard_by="tenant")
    changes = first.changes()
    gained = next(changes)
    before = first.read(1, LINEARIZABLE, len)
    assert before.value == 10 and first.is_ready()
    joined = []

    def move(rows):
        joined.append(join(client, users, "second:1", shard_by="tenant"))
        first.leave()
        return len(rows)

    with pytest.raises(watchd.NotOwner):
        first.read(1, ANY, move)
    [second] = joined
    after = second.read(1, LINEARIZABLE, len)
    assert after.value == 10 and after.epoch > before.epoch
    assert {it.owner for it in second.ranges()} == {"second:1"}
    assert gained.kind == "gained" and ("lost", gained.range) in list(changes)
    assert not first.is_ready()


def test_a_held_gil_loses_no_lease(client, sql, users):
    group = join(client, users, "only:1")
    epoch = group.read(1, ANY).epoch
    sql(f"UPDATE {users} SET email = 'new'")
    # Longer than a lease, and PyDLL keeps the GIL.
    ctypes.PyDLL(None).sleep(4)
    answer = group.read(1, watchd.within(1))
    assert (answer.epoch, answer.value.get(1)["email"]) == (epoch, "new")


def query(table):
    return f"SELECT (SELECT email FROM {table} WHERE id = %s::int), pg_current_snapshot()::text"


def test_a_loader_runs_once_until_its_row_changes(client, sql, users):
    loads = []

    def load(key):
        loads.append(key)
        if key == "13":
            raise RuntimeError("unlucky")
        return sql(query(users), [key]).fetchone()

    group = client.look_aside_sql(users, users, load, advertise="only:1")
    group.ready()

    def is_hit():
        count = len(loads)
        assert group.read(1, LINEARIZABLE).value == "u1"
        return len(loads) == count

    eventually(is_hit)
    sql(f"UPDATE {users} SET email = 'new' WHERE id = 1")
    assert group.read(1, LINEARIZABLE).value == "new"
    with pytest.raises(watchd.LoaderFailed, match="unlucky"):
        group.read(13, ANY)


def test_asyncio_members_load_and_compute_in_coroutines(sql, users):
    async def load(key):
        return await asyncio.to_thread(lambda: sql(query(users), [key]).fetchone())

    async def upper(email):
        await asyncio.sleep(0)
        return email.upper()

    async def run():
        client = await watchd.aio.connect()
        group = await client.look_aside_sql(users, users, load, advertise="only:1")
        await group.ready()
        answers = await asyncio.gather(*(group.read(n, LINEARIZABLE, upper) for n in range(1, 41)))
        assert [it.value for it in answers] == [f"U{n}" for n in range(1, 41)]
        rows = await client.group(users + "-rows", users, look_aside=True, advertise="only:1")
        async with rows:
            await rows.ready()
            assert (await rows.read(2, LINEARIZABLE)).value.get(2)["email"] == "u2"

    asyncio.run(run())


def test_workers_that_share_an_address_are_told_what_to_do(client, users):
    first = join(client, users, "shared:1")
    with watchd.connect(timeout=1) as other, pytest.raises(watchd.InvalidRequest, match="its own"):
        join(other, users, "shared:1")
    assert first.is_ready()


def test_a_shard_column_that_is_gone_is_the_tables_fault(client, sql, users):
    group = join(client, users, "only:1", shard_by="tenant")
    sql(f"ALTER TABLE {users} RENAME tenant TO org")
    with pytest.raises(watchd.BadTable, match="tenant"):
        group.read(1, LINEARIZABLE)

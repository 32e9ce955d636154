import asyncio

import watchd
from watchd import signals


def test_a_watch_resumes_after_its_cursor_with_old_rows_and_alters(client, sql, users):
    selection = watchd.table(users, where={"tenant": 1})
    with client.watch(selection, patch=True) as watch:
        seen = []
        while not isinstance(signal := next(watch), signals.Progress):
            seen.append(signal)
    assert list(watch) == []
    kinds = [signals.Resync, signals.Schema, *[signals.Row] * 10, signals.SnapshotEnd]
    assert [type(it) for it in seen] == kinds
    assert seen[1] == signals.Schema(
        users, {"id": "bigint", "tenant": "integer", "email": "text"}, ("id",)
    )

    sql(f"UPDATE {users} SET email = 'new' WHERE id IN (1, 2)")
    sql(f"ALTER TABLE {users} ADD age int DEFAULT 7")
    goal = client.barrier()
    sql(f"DELETE FROM {users} WHERE id = 5")

    async def resume():
        changes = []
        client = await watchd.aio.connect()
        async for it in client.watch(selection, after=signal.cursor, patch=True, old=True):
            if not isinstance(it, signals.Progress | signals.Schema):
                changes.append(it)
            if isinstance(it, signals.Delete):
                return changes

    update, alter, delete = asyncio.run(resume())
    assert (update.key, update.old["email"], update.row["email"]) == (("1",), "u1", "new")
    assert alter.add == {"age": 7}
    assert delete.key == ("5",) and update.version <= goal < delete.version


def test_changed_waits_for_the_next_rows(client, sql, users):
    view = client.view(users)
    now = view.read(watchd.LINEARIZABLE)
    sql(f"DELETE FROM {users} WHERE id = 1")
    while 1 in now:
        before, now = now, view.changed(now.version)
        assert before.version < now.version

import asyncio
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import pydantic
import pytest
from conftest import paused_nodes

import watchd
from watchd import ANY, LINEARIZABLE


def test_each_kind_of_freshness_sees_its_commit(client, sql, users):
    view = client.view(users)
    for number, fresh in enumerate(
        [
            lambda: LINEARIZABLE,
            lambda: watchd.within(0),
            lambda: watchd.at_least(str(client.barrier())),
            lambda: watchd.written(sql(watchd.POSITION_SQL).fetchone()[0]),
        ]
    ):
        before = view.read(ANY)
        sql(f"UPDATE {users} SET tenant = {number + 100} WHERE id = 1")
        now = view.read(fresh())
        assert now.get(1)["tenant"] == number + 100 != before.get(1)["tenant"]
        assert before.version < now.version
    assert now.get(41) is None and 40 in now and len(now) == 40
    assert [row["id"] for row in now] == list(range(1, 41))


def test_conditions_and_indexes_follow_rows_that_swap_values(client, sql, users):
    view = client.view(users, where={"tenant": [1, None]}, indexes=["email"])
    sql(f"UPDATE {users} SET email = CASE id WHEN 1 THEN 'u5' ELSE 'u1' END WHERE id IN (1, 5)")
    sql(f"UPDATE {users} SET tenant = CASE id WHEN 9 THEN 2 END WHERE id IN (2, 9)")
    now = view.read(LINEARIZABLE)
    found = [[row["id"] for row in now.find("email", f"u{n}")] for n in (1, 5, 2, 9)]
    assert found == [[5], [1], [2], []]
    assert len(client.view(users, where={"tenant": []}).read(LINEARIZABLE)) == 0


def test_values_have_pythons_types_and_serve_as_keys(client, create):
    row = {
        "id": 2**63 - 1,
        "price": Decimal("12345678901234567890.120"),
        "at": datetime(2024, 2, 29, 1, 2, 3, 456789, UTC),
        "day": date(2024, 2, 29),
        "clock": time(1, 2, 3),
        "token": UUID(int=7),
        "raw": b"\0\xff",
        "doc": {"n": 2**70},
        "tags": ["a,b", None],
        "flag": True,
    }
    table = create(
        """id bigint, price numeric, at timestamptz, day date, clock time, token uuid, raw bytea,
           doc jsonb, tags text[], flag bool, PRIMARY KEY (id, price, at, day, token, raw, flag)""",
        f"""VALUES ({row["id"]}, {row["price"]}, '2024-02-29 03:02:03.456789+02', '2024-02-29',
           '01:02:03', '{row["token"]}', '\\x00ff', '{{"n": {2**70}}}', '{{"a,b",NULL}}', true)""",
    )
    now = client.view(table).read(LINEARIZABLE)
    key = tuple(row[name] for name in ("id", "price", "at", "day", "token", "raw", "flag"))
    assert now.get(key) == row
    assert now.prefixed(row["id"]) == [row] and now.prefixed(row["id"] - 1) == []


def test_each_row_is_found_by_its_own_key(client, create):
    days = "unnest('{infinity,9999-12-31,-infinity,0001-01-01}'::date[]) WITH ORDINALITY"
    rows = f"SELECT *, 1e6, 1e15 FROM {days}"
    table = create("day date, n int, a real, b float8, PRIMARY KEY (day, a, b)", rows)
    now = client.view(table).read(LINEARIZABLE)
    assert [now.get((row["day"], row["a"], row["b"]))["n"] for row in now] == [3, 4, 2, 1]
    assert [now.prefixed(day)[0]["n"] for day in (date.max, "infinity")] == [2, 1]


@dataclass
class Plain:
    email: str = "default"


class Checked(pydantic.BaseModel):
    email: str = "default"


def test_no_default_stands_in_for_a_column_that_is_gone(client, sql, users):
    views = [client.view(users, row=row) for row in (Plain, Checked, lambda it: it.get("email"))]
    indexed = client.view(users, indexes=["email"])
    sql(f"ALTER TABLE {users} RENAME email TO address")
    for view in views[:2]:
        with pytest.raises(watchd.BadRow, match="no column for email"):
            view.read(LINEARIZABLE).get(1)
    assert list(views[2].read(LINEARIZABLE)) == [None] * 40
    with pytest.raises(watchd.BadTable, match="email"):
        indexed.read(LINEARIZABLE)


def test_typed_tables_share_a_version_and_a_misfit_fails_only_its_own_read(
    client, sql, users, create
):
    others = create("id int PRIMARY KEY, email text", "VALUES (1, 'a'), (2, 'b')")
    both = watchd.tables(watchd.table(users, row=Plain), watchd.table(others, row=Checked))
    view = client.view(both)
    sql(f"UPDATE {others} SET email = NULL WHERE id = 2")
    plain, checked = view.read(LINEARIZABLE)
    assert (plain.get(1), checked.get(1)) == (Plain("u1"), Checked(email="a"))
    assert plain.version == checked.version
    with pytest.raises(watchd.BadRow, match=r"key \(2\)"):
        checked.get(2)


def test_a_silent_cluster_fails_fresh_reads_and_a_wait_can_be_cancelled(users):
    async def run():
        async with await watchd.aio.connect(read_timeout=0.3) as client:
            view = await client.view(users)
            with paused_nodes():
                with pytest.raises(watchd.TryAgain):
                    await view.read(LINEARIZABLE)
                with pytest.raises(watchd.Stale):
                    await view.read(watchd.within(0.1))
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(client.barrier(), 0.05)
                assert len(await view.read(ANY)) == 40
            await client.barrier()
        with pytest.raises(watchd.Closed):
            await view.read(ANY)

    asyncio.run(run())


def test_mistakes_are_named(client, users):
    now = client.view(users).read(ANY)
    for mistake, error, words in [
        (lambda: client.view("absent"), watchd.BadTable, "absent"),
        (lambda: client.view(users, were={"tenant": 1}), TypeError, "were"),
        (lambda: client.view(users, where={"tenent": 1}), watchd.WatchdError, "tenent"),
        (lambda: client.view(users, indexes="email"), watchd.InvalidRequest, "email"),
        (lambda: now.get("one"), watchd.InvalidRequest, "one"),
        (lambda: now.get(None), watchd.InvalidRequest, "NoneType"),
        (lambda: now.find("email", "u1"), watchd.InvalidRequest, "index"),
        (lambda: watchd.at_least("any"), watchd.InvalidRequest, "not a version"),
        (lambda: watchd.within(-1), watchd.InvalidRequest, "zero or more"),
    ]:
        with pytest.raises(error, match=words):
            mistake()


def test_versions_of_two_histories_are_not_ordered():
    old, new = watchd.Version("1-00000000000000ff"), watchd.Version("2-0000000000000001")
    assert not (old <= new or old >= new or old < new or old > new or old == new)

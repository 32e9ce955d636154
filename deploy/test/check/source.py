"""PostgreSQL in a pod, and the writes to it."""

import contextlib
import json
import random
import secrets
import threading
import time

from bank import Row
from namespace import DATA, REPOSITORY, Namespace, is_ready
from verdict import wait_for

ACCOUNTS = 800
TRANSFERS_PER_SECOND = 50
PSQL = ["exec", "--stdin", "postgres-0", "--", "psql", "-XqAt", "--set=ON_ERROR_STOP=1"]


class Source:
    def __init__(self, namespace: Namespace, image: str) -> None:
        self._namespace = namespace
        password = secrets.token_hex(16)
        namespace.create("postgres.yaml", image=image, password=password)
        self.start()
        schemas = [REPOSITORY / "examples/authz/schema.sql", DATA / "bank.sql"]
        self.sql(f"\\set password {password}\n" + "".join(path.read_text() for path in schemas))

    def start(self) -> None:
        self._namespace.kubectl("scale", "statefulset/postgres", "--replicas=1")
        pods = self._namespace.pods
        wait_for("PostgreSQL", lambda: any(map(is_ready, pods("app=postgres").values())))

    def stop(self) -> None:
        self._namespace.kubectl("scale", "statefulset/postgres", "--replicas=0")
        wait_for("PostgreSQL to stop", lambda: not self._namespace.pods("app=postgres"))

    def sql(self, statements: str) -> str:
        return self._namespace.kubectl(*PSQL, stdin=statements).strip()

    def transfers(self) -> int:
        return int(self.sql("SELECT transfers FROM counter"))

    def slots(self) -> int:
        return int(self.sql("SELECT count(*) FROM pg_replication_slots"))

    def rows(self, table: str) -> dict[int, Row]:
        rows = json.loads(self.sql(f"SELECT json_agg(each_row) FROM {table} each_row"))
        return {row["id"]: row for row in rows}


class Writer:
    """Makes transfers until it is stopped, or PostgreSQL is."""

    def __init__(self, namespace: Namespace) -> None:
        self._psql = namespace.spawn("writer", *PSQL, piped=False)
        self._stopping = threading.Event()
        threading.Thread(target=self._write, daemon=True).start()

    def _write(self) -> None:
        assert self._psql.stdin
        with contextlib.suppress(BrokenPipeError), self._psql.stdin as statements:
            while not self._stopping.is_set():
                payer, payee = random.sample(range(ACCOUNTS), 2)
                call = f"CALL transfer({payer}, {payee}, {random.randint(1, 99)});"
                print(call, file=statements, flush=True)
                time.sleep(1 / TRANSFERS_PER_SECOND)

    def stop(self) -> None:
        self._stopping.set()
        self._psql.wait(timeout=60)

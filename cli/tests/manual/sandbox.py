"""Where one page's samples run: an empty folder, `watchd dev`, and the servers that they name."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pages import ROOT

DEADLINE_SECONDS = 120
# The ports that the manual names. Each is replaced by a free one.
PORTS = re.compile(r"\b(74[01]\d|6379|9092|9093|4222|3306|808\d)\b")
JAVA = f"{ROOT}/scripts/with-kafka java -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xmx1g"
KAFKA_SETTINGS = """
process.roles=broker,controller
node.id=1
listeners=PLAINTEXT://127.0.0.1:9092,CONTROLLER://127.0.0.1:9093
controller.listener.names=CONTROLLER
controller.quorum.voters=1@127.0.0.1:9093
log.dirs=kafka
offsets.topic.replication.factor=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
"""
MYSQL = "mysqld --no-defaults --user=$(id -un) --datadir=$PWD/mysql"
SERVERS = {
    "3306": f"""PATH=$({ROOT}/scripts/mysql-bin 8.4):$PATH
        {MYSQL} --initialize-insecure
        exec {MYSQL} --bind-address=127.0.0.1 --port=3306 --socket=$PWD/mysql.sock --mysqlx=OFF \\
          --gtid-mode=ON --enforce-gtid-consistency=ON""",
    "4222": "nats-server --addr 127.0.0.1 --port 4222 --jetstream --store_dir nats",
    "6379": "redis-server --bind 127.0.0.1 --port 6379",
    "9092": f"""echo '{KAFKA_SETTINGS}' >kafka.properties
        {JAVA} kafka.tools.StorageTool format -t watchdwatchdwatchdwatg -c kafka.properties
        exec {JAVA} kafka.Kafka kafka.properties""",
}


class Failure(Exception):
    """A sample did not do what its page says."""


@dataclass(frozen=True)
class Job:
    script: str
    process: subprocess.Popen[bytes]
    log: Path

    def output(self) -> str:
        return self.log.read_text()

    def failure(self, why: str) -> Failure:
        return Failure(f"{self.script.strip()}\n--- {why}\n--- It printed:\n{self.output()}")

    def wait_until(self, is_done: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + DEADLINE_SECONDS
        while True:
            has_ended = self.process.poll() is not None
            if is_done():
                return
            if has_ended or time.monotonic() > deadline:
                raise self.failure(f"Expected {what}")
            time.sleep(0.02)

    def signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Sandbox:
    def __init__(self, folder: Path, watchd: Path) -> None:
        self.folder = folder
        self.jobs: list[Job] = []
        self.ports: dict[str, int] = {}
        self.sql_client = 'psql "$DB" --set ON_ERROR_STOP=1'
        self.environment = os.environ | {
            "PATH": f"{watchd.parent}:{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "WATCHD_ENDPOINT": self.with_free_ports("127.0.0.1:7400"),
        }
        (folder / "node_modules").symlink_to(ROOT / "node_modules")

    def port(self, named: str) -> int:
        while named not in self.ports:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                port = listener.getsockname()[1]
            if port not in self.ports.values():
                self.ports[named] = port
        return self.ports[named]

    def with_free_ports(self, text: str) -> str:
        return PORTS.sub(lambda found: str(self.port(found[0])), text)

    def is_listening(self, named: str) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port(named))) == 0

    def start_servers(self, samples: str) -> None:
        dev = self.start("watchd dev --listen 127.0.0.1:7400")
        for port in filter(samples.__contains__, SERVERS):
            self.start_server(port)
        if "3306" in samples:
            self.sql_client = '"$MYSQL" --no-defaults --socket=mysql.sock --user=root'
            self.run(f"MYSQL=$({ROOT}/scripts/mysql-bin 8.4)/mysql")
        dev.wait_until(lambda: "Ctrl-C" in dev.output(), "its greeting")
        self.environment["DB"] = re.findall(r"psql (\S+)", dev.output())[0]

    def start_server(self, port: str) -> None:
        self.start(SERVERS[port]).wait_until(lambda: self.is_listening(port), "it to listen")

    def save(self, name: str, text: str) -> None:
        (self.folder / name).write_text(self.with_free_ports(text))

    def start(self, script: str, before: str = "") -> Job:
        log = self.folder / f".log-{len(self.jobs)}"
        with log.open("w") as output:
            process = subprocess.Popen(
                ["bash", "-euo", "pipefail", "-c", before + self.with_free_ports(script)],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        self.jobs.append(Job(script, process, log))
        return self.jobs[-1]

    def run(self, script: str) -> Job:
        """Runs it to its end. The variables that it sets are kept, as in one terminal."""
        job = self.start(script, before="set -a; trap 'env -0 >.variables' EXIT\n")
        job.wait_until(lambda: job.process.poll() is not None, "it to end")
        pairs = (
            pair.partition("=") for pair in (self.folder / ".variables").read_text().split("\0")
        )
        self.environment |= {name: value for name, _, value in pairs if name}
        return job

    def close(self) -> None:
        # The cluster is the first job, and must outlive the members that leave it.
        for job in reversed(self.jobs):
            job.signal_group(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.process.wait(DEADLINE_SECONDS)
            job.signal_group(signal.SIGKILL)

"""These tests need a cluster, which `make test` starts for them."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

import watchd

numbers = itertools.count()


@pytest.fixture
def sql():
    with psycopg.connect(os.environ["WATCHD_TEST_POSTGRES"], autocommit=True) as connection:
        yield connection.execute


@pytest.fixture
def create(sql):
    def create(columns, rows):
        name = f"t{next(numbers)}"
        sql(f"CREATE TABLE {name} ({columns}); INSERT INTO {name} {rows}")
        sql(f"ALTER PUBLICATION watchd ADD TABLE {name}")
        return name

    return create


@pytest.fixture
def users(create):
    rows = "SELECT n, n % 4, 'u' || n FROM generate_series(1, 40) n"
    return create("id bigint PRIMARY KEY, tenant int, email text", rows)


@pytest.fixture
def client():
    with watchd.connect() as client:
        yield client


def is_stopped(pid):
    threads = Path(f"/proc/{pid}/task").iterdir()
    try:
        return all("T (stopped)" in (thread / "status").read_text() for thread in threads)
    except (FileNotFoundError, ProcessLookupError):
        return False


@contextmanager
def paused_nodes():
    pids = [int(pid) for pid in os.environ["WATCHD_TEST_NODE_PIDS"].split()]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        # The other threads run on until the one that takes the signal has been scheduled.
        eventually(lambda: all(map(is_stopped, pids)))
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def eventually(attempt):
    deadline = time.monotonic() + 60
    while not (result := attempt()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def listener():
    bound = socket.create_server(("127.0.0.1", 0))
    return bound, f"127.0.0.1:{bound.getsockname()[1]}"


@contextmanager
def python(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], **pipes, **options) as process:
        try:
            yield process
        finally:
            process.terminate()

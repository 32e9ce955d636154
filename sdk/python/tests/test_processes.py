import signal
from urllib.request import urlopen

import pytest
from conftest import listener, python

WSGI = """
import functools, watchd

@functools.cache
def view():
    return watchd.connect().view("{table}")

{at_import}

def app(environ, start_response):
    start_response("200 OK", [])
    try:
        return [view().read(watchd.LINEARIZABLE).get(1)["email"].encode()]
    except watchd.Forked as error:
        return [str(error).encode()]
"""


@pytest.mark.parametrize(
    ("at_import", "flags", "answer"),
    [
        ("view()", [], "u1"),
        ("view()", ["--preload"], "connect in each worker"),
        ("watchd.connect().barrier()", ["--preload"], "u1"),
    ],
)
def test_gunicorns_workers_work_or_say_what_to_do(tmp_path, users, at_import, flags, answer):
    (tmp_path / "service.py").write_text(WSGI.format(table=users, at_import=at_import))
    bound, address = listener()
    command = ["-m", "gunicorn", "--workers=2", f"--bind=fd://{bound.fileno()}", *flags]
    with bound, python(*command, "service:app", cwd=tmp_path, pass_fds=[bound.fileno()]):
        assert answer in urlopen(f"http://{address}", timeout=60).read().decode()


def test_ctrl_c_ends_a_wait(users):
    code = f"""
import watchd
changes = watchd.connect().group("{users}", "{users}", advertise="only:1")
changes.ready()
print("waiting", flush=True)
list(changes.changes())
"""
    with python("-c", code) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]


def test_open_handles_keep_no_process_alive(users):
    code = f"""
import watchd
client = watchd.connect()
view, watch = client.view("{users}"), client.watch("{users}")
group = client.look_aside_sql("{users}", "{users}", print, advertise="only:1")
group.ready()
"""
    with python("-c", code) as process:
        assert process.communicate(timeout=60) == ("", "") and process.returncode == 0

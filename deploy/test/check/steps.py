"""What is done to the release, in order. After each step, main.py checks that all is well."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from consumer import CLIENT, TOKEN, Consumer
from https import metrics_status
from namespace import Namespace, is_ready
from release import AUTHZ, SETS, Release
from source import Source, Writer
from verdict import CommandError, Failure, require, wait_for

# Longer than a lease, and than a readiness probe needs to give up.
OUTAGE_SECONDS = 15


@dataclass
class World:
    namespace: Namespace
    source: Source
    release: Release
    consumer: Consumer
    writer: Writer


def refuse_strangers(world: World) -> None:
    """Call with no token, and with the wrong one"""
    namespace = world.namespace
    for arguments in [["scan", "counter"], ["scan", "memberships", TOKEN], ["status", TOKEN]]:
        try:
            namespace.kubectl(*CLIENT, *arguments)
        except CommandError as error:
            require("token" in error.stderr, f"the refusal does not say why: {error}")
        else:
            raise Failure(f"`watchd {' '.join(arguments)}` was not refused")
    monitor = namespace.secret("watchd-token-monitor", "token")
    for pod in ["watchd-coordinator-0", "watchd-node-0"]:
        for token, expected in [(None, 401), (monitor, 200)]:
            status = metrics_status(namespace, pod, f"watchd.{namespace.name}.svc", token)
            require(status == expected, f"/metrics of {pod} gave {status}, and not {expected}")


def delete_leader(world: World) -> None:
    """Delete the leader's pod"""
    world.namespace.kubectl("delete", "pod", world.release.leader())


def delete_reader(world: World) -> None:
    """Delete the reader's pod"""
    world.namespace.kubectl("delete", "pod", world.release.reader())


def wipe_leader(world: World) -> None:
    """Wipe the leader's volume"""
    _wipe(world.namespace, world.release.leader())


def wipe_reader(world: World) -> None:
    """Wipe the reader's volume"""
    _wipe(world.namespace, world.release.reader())


def _wipe(namespace: Namespace, pod: str) -> None:
    def claim_id() -> str:
        return str(namespace.get("pvc", f"data-{pod}")["metadata"]["uid"])

    old = claim_id()
    namespace.kubectl("delete", f"pvc/data-{pod}", f"pod/{pod}")
    wait_for("a new volume", lambda: claim_id() != old)


def restart_sets(world: World) -> None:
    """Restart both sets at once"""
    kubectl = world.namespace.kubectl
    world.release.roll(lambda: kubectl("rollout", "restart", *SETS), ["coordinator", "node"])


def restart_authz(world: World) -> None:
    """Restart the example"""
    world.release.roll(lambda: world.namespace.kubectl("rollout", "restart", AUTHZ), ["authz"])


def scale_up(world: World) -> None:
    """Scale from 3 nodes to 5"""

    def holders() -> set[str]:
        tables = world.release.status()["tables"]
        ranges = (each for table in tables for each in table["ranges"])
        return {node for each in ranges for node in [each["owner"], *each["standbys"]]}

    world.release.scale(5)
    wait_for("the new nodes to hold ranges", lambda: len(holders()) == 5)


def scale_down(world: World) -> None:
    """Scale from 5 nodes to 3"""

    def forget(name: str) -> bool:
        world.release.watchd("drain", name, "--forget")
        return True

    world.release.scale(3)
    for name in ["watchd-node-3", "watchd-node-4"]:
        wait_for(f"{name} to be forgotten", partial(forget, name))


def resize_coordinators(world: World) -> None:
    """Go from 3 coordinators to 5 and back, as the manual says"""
    release, pods = world.release, ["watchd-coordinator-3", "watchd-coordinator-4"]
    domain = release.status()["leader"].partition(".")[2]
    release.apply("--set=coordinator.replicas=5")
    for pod in pods:
        add = partial(release.watchd, "membership", "add", f"{pod}.{domain}")
        wait_for(f"{pod} to join", add)
    require(len(release.status()["coordinators"]) == 5, "the group did not grow")
    for pod in pods:
        release.watchd("membership", "remove", f"{pod}.{domain}")
    release.apply("--set=coordinator.replicas=3")


def upgrade(world: World) -> None:
    """Upgrade with settings that roll both sets"""
    release = world.release
    secrets = release.secrets()
    settings = "--set=coordinator.settings.range-rate=25000,node.settings.retention-size=512MiB"
    release.roll(lambda: release.apply(settings), ["coordinator", "node"])
    require(release.secrets() == secrets, "the upgrade changed a Secret")


def rotate(world: World) -> None:
    """Reissue the certificate and revoke a token, with no restart"""
    namespace, release, name = world.namespace, world.release, "rotated.watchd.test"
    pods = release.pod_ids()
    doomed = f"--token={namespace.secret('watchd-token-doomed', 'token')}"
    watch = namespace.spawn("revoked", *CLIENT, "watch", "counter", doomed, piped=False)
    log = namespace.logs / "revoked.log"
    wait_for("the watch to flow", lambda: '"progress"' in log.read_text())

    release.apply(f"--set=tls.extraHosts={{{name}}},auth.tokens.doomed=null")
    wait_for("the revoked token's watch to end", watch.poll)
    require("token" in log.read_text(), "the watch ended for another reason: see revoked.log")
    for pod in release.pods("coordinator") | release.pods("node"):
        attempt = partial(metrics_status, namespace, pod, name, None)
        wait_for(f"{pod} to show the new certificate", attempt)
    require(release.pod_ids() == pods, "pods were restarted")


def lose_quorum(world: World) -> None:
    """Stop two coordinators of three"""
    world.namespace.kubectl("scale", SETS[0], "--replicas=1")
    wait_for("two coordinators to stop", lambda: len(world.release.pods("coordinator")) == 1)
    _stay_ready(world.release)
    world.consumer.reach(world.source.transfers() + 1)
    world.namespace.kubectl("scale", SETS[0], "--replicas=3")


def lose_source(world: World) -> None:
    """Stop PostgreSQL, and delete a node's pod meanwhile"""
    world.source.stop()
    _stay_ready(world.release)
    world.namespace.kubectl("delete", "pod", "watchd-node-1")
    wait_for("the new pod", lambda: sum(map(is_ready, world.release.pods("node").values())) == 3)
    world.source.start()
    world.writer.stop()
    world.writer = Writer(world.namespace)


def _stay_ready(release: Release) -> None:
    deadline = time.monotonic() + OUTAGE_SECONDS
    while time.monotonic() < deadline:
        unready = [name for name, pod in release.pods().items() if not is_ready(pod)]
        require(not unready, f"the outage made {unready} unready")
        time.sleep(1)


STEPS: list[Callable[[World], None]] = [
    refuse_strangers,
    delete_leader,
    delete_reader,
    wipe_leader,
    wipe_reader,
    restart_sets,
    restart_authz,
    scale_up,
    scale_down,
    resize_coordinators,
    upgrade,
    rotate,
    lose_quorum,
    lose_source,
]

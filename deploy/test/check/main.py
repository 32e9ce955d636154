"""Installs the chart in a new namespace, and takes it through steps.py under writes."""

import argparse
import signal
import sys
import time
from pathlib import Path

import authz
from bank import Violation
from consumer import Consumer
from namespace import Namespace
from release import Release, image_values
from source import ACCOUNTS, Source, Writer
from steps import STEPS, World, lose_source
from verdict import Failure, require, wait_for

# After this long, a client with the default --timeout gives up.
PAUSE_SECONDS_MAX = 30
RANGES = 8


def install(namespace: Namespace, flags: argparse.Namespace) -> World:
    wait_for("the namespace", lambda: namespace.get("serviceaccount", "default"))
    source = Source(namespace, flags.postgres_image)
    values = image_values("image", flags.image) + image_values("authz.image", flags.authz_image)
    if flags.ready_delay is not None:
        values.append(f"--set=readyDelaySeconds={flags.ready_delay}")
    release, started = Release(namespace, values), time.monotonic()
    release.apply()
    namespace.create("client.yaml", image=flags.image)
    release.settle()
    print(f"From `helm install` to a healthy cluster: {time.monotonic() - started:.0f} s\n")

    # So that a transfer spans nodes, and each of five has something to hold.
    for key in range(0, ACCOUNTS, ACCOUNTS // RANGES)[1:]:
        release.watchd("range", "split", "accounts", str(key), pod="watchd-coordinator-0")
    namespace.kubectl("wait", "--for=condition=Ready", "--timeout=5m", "pod/client")
    return World(namespace, source, release, Consumer(namespace), Writer(namespace))


def check_all_is_well(world: World) -> None:
    world.release.settle()
    world.consumer.reach(world.source.transfers() + 1)
    replicas = list(world.release.pods("authz"))
    authz.check_revocation(world.namespace, world.source, replicas)
    authz.check_no_resync(world.namespace, replicas)


def take_steps(world: World) -> None:
    check_all_is_well(world)
    world.consumer.take_longest_pause()
    print(f"{'Step':<62}{'Healthy after':>14}{'Longest pause':>15}")
    for step in STEPS:
        print(f"{step.__doc__:<62}", end="")
        started = time.monotonic()
        step(world)
        check_all_is_well(world)
        pause = world.consumer.take_longest_pause()
        print(f"{time.monotonic() - started:>12.0f} s{pause:>13.1f} s")
        require(pause < PAUSE_SECONDS_MAX or step is lose_source, "Live: the consumer stalled")


def compare_with_source(world: World) -> None:
    world.writer.stop()
    world.consumer.reach(world.source.transfers())
    bank = world.consumer.bank
    for table, rows in bank.tables.items():
        require(rows == world.source.rows(table), f"Consistent: the copy of {table} differs")
    world.release.watchd("verify", *bank.tables)
    print(f"\nThe copy and every replica equal the source, after {bank.transfers} transfers.")
    print(f"The copy was right at all {world.consumer.progress_lines} progress lines: no resync.")


def prove_that_the_checker_can_fail(world: World) -> None:
    detach(world)
    world.source.sql("CALL transfer(0, 1, 1)")
    world.release.watchd("source", "attach")
    try:
        world.consumer.reach(world.source.transfers())
    except Violation as violation:
        require(str(violation).startswith("No resync"), str(violation))
        print(f"With the slot dropped on purpose, the checker objects. {violation}")
    else:
        raise Failure("the checker did not notice that the slot was dropped")


def detach(world: World) -> None:
    world.release.watchd("source", "detach")
    require(world.source.slots() == 0, "a slot is left after `watchd source detach`")


def uninstall(world: World) -> None:
    world.release.settle()
    detach(world)
    started = time.monotonic()
    world.namespace.helm("uninstall", "watchd")
    wait_for("the pods to go", lambda: not world.release.pods(), seconds=600)
    require(world.source.slots() == 0, "a slot is left after `helm uninstall`")
    print(f"Detached, and uninstalled in {time.monotonic() - started:.0f} s: no slot is left.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["--context", "--image", "--authz-image", "--postgres-image"]:
        parser.add_argument(name, required=True)
    parser.add_argument("--logs", type=Path, required=True)
    parser.add_argument("--ready-delay", type=int, help="instead of the chart's default")
    flags = parser.parse_args()
    # So that the namespace is deleted.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Namespace(flags.context, flags.logs) as namespace:
            print(f"In the namespace {namespace.name} of the context {flags.context}")
            world = install(namespace, flags)
            take_steps(world)
            compare_with_source(world)
            prove_that_the_checker_can_fail(world)
            uninstall(world)
    except Failure as failure:
        sys.exit(f"\nFAILED: {failure}\nThe logs are in {flags.logs}")
    print("PASSED")


if __name__ == "__main__":
    main()

"""The chart's release, as an operator handles it."""

import json
from collections.abc import Callable

from namespace import DATA, REPOSITORY, Json, Namespace, is_ready
from verdict import require, wait_for

PODS = "app.kubernetes.io/instance=watchd"
SETS = ["statefulset/watchd-coordinator", "statefulset/watchd-node"]
AUTHZ = "deployment/watchd-authz"
COORDINATORS = AUTHZ_REPLICAS = 3


def image_values(path: str, image: str) -> list[str]:
    name, at, digest = image.partition("@")
    repository, _, tag = name.rpartition(":")
    require(repository and "/" not in tag, f"the image {image} needs a tag")
    return [f"--set-string={path}.repository={repository},{path}.tag={tag}{at}{digest}"]


class Release:
    def __init__(self, namespace: Namespace, values: list[str]) -> None:
        self.nodes = 3
        self._namespace = namespace
        self._values = [f"--values={DATA / 'values.yaml'}", *values]

    def apply(self, *values: str) -> None:
        """Installs or upgrades, with these on top of all earlier values."""
        self._values += values
        chart = str(REPOSITORY / "deploy/chart")
        self._namespace.helm("upgrade", "--install", "watchd", chart, *self._values)

    def watchd(self, *arguments: str, pod: str = "watchd-node-0") -> str:
        return self._namespace.kubectl("exec", pod, "--", "watchd", *arguments)

    def status(self) -> Json:
        return json.loads(self.watchd("status", "--json"))

    def leader(self) -> str:
        return str(self.status()["leader"]).partition(".")[0]

    def reader(self) -> str:
        return str(self.status()["source"]["reader"])

    def pods(self, component: str | None = None) -> dict[str, Json]:
        only = f",app.kubernetes.io/component={component}" if component else ""
        return self._namespace.pods(PODS + only)

    def pod_ids(self) -> set[str]:
        return {pod["metadata"]["uid"] for pod in self.pods().values()}

    def secrets(self) -> dict[str, Json]:
        secrets = self._namespace.get("secrets", f"--selector={PODS}")["items"]
        return {secret["metadata"]["name"]: secret["data"] for secret in secrets}

    def scale(self, nodes: int) -> None:
        self.nodes = nodes
        self._namespace.kubectl("scale", "statefulset/watchd-node", f"--replicas={nodes}")

    def roll(self, start: Callable[[], object], components: list[str]) -> None:
        """Waits until `start` has replaced every pod of these components."""

        def ids() -> set[str]:
            pods = (pod for each in components for pod in self.pods(each).values())
            return {pod["metadata"]["uid"] for pod in pods}

        old = ids()
        start()
        wait_for("the old pods to go", lambda: not old & ids(), seconds=900)

    def settle(self) -> None:
        """Waits until every pod is ready, and `watchd status` shows nothing amiss."""
        wait_for("every pod to be ready", self._pods_are_ready)
        wait_for("a healthy status", lambda: self._is_healthy(self.status()))
        for name, pod in self.pods().items():
            restarts = pod["status"]["containerStatuses"][0]["restartCount"]
            # The example exits if watchd is slow to come up beside it.
            require(restarts == 0 or "authz" in name, f"{name} has crashed")

    def _pods_are_ready(self) -> bool:
        pods = self.pods().values()
        return len(pods) == COORDINATORS + self.nodes + AUTHZ_REPLICAS and all(map(is_ready, pods))

    def _is_healthy(self, status: Json) -> bool:
        (self._namespace.logs / "status.json").write_text(json.dumps(status, indent=2))
        voters = [each["heard"] and each["role"] != "learner" for each in status["coordinators"]]
        nodes = [node["live"] and not node["draining"] for node in status["nodes"]]
        caches = [each["state"] for group in status["groups"] for each in group["members"]]
        ranges = [each for table in status["tables"] for each in table["ranges"]]
        return bool(
            voters == [True] * COORDINATORS
            and nodes == [True] * self.nodes
            and caches == ["ready"] * AUTHZ_REPLICAS
            and status["source"]["received"]
            and ranges
            and all(each["standbys"] for each in ranges)
            and not any(each["not_ready"] or each["moving"] for each in ranges)
        )

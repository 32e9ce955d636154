"""kubectl and helm, bound to one context and to a namespace that the test creates."""

import base64
import json
import secrets
import subprocess
from pathlib import Path
from string import Template
from typing import Any

from verdict import CommandError

DATA = Path(__file__).parent / "data"
REPOSITORY = Path(__file__).parents[3]
COMMAND_SECONDS_MAX = 900
Json = Any


def run(command: list[str], stdin: str = "") -> str:
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=COMMAND_SECONDS_MAX
    )
    if done.returncode != 0:
        raise CommandError(f"`{' '.join(command)}`", done.stderr.strip())
    return done.stdout


def is_ready(pod: Json) -> bool:
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


class Namespace:
    def __init__(self, context: str, logs: Path) -> None:
        # To kubectl, an empty name means the current context.
        assert context
        self.name = f"watchd-test-{secrets.token_hex(3)}"
        self.logs = logs
        self._kubectl = ["kubectl", f"--context={context}", f"--namespace={self.name}"]
        self._helm = ["helm", f"--kube-context={context}", f"--namespace={self.name}"]
        self._children: list[subprocess.Popen[str]] = []
        self._followed: set[str] = set()

    def __enter__(self) -> "Namespace":
        # Its pods must meet the strictest of the Pod Security Standards.
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self.name, "labels": labels}
        manifest = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        self.kubectl("create", "--filename=-", stdin=json.dumps(manifest))
        return self

    def __exit__(self, *_: object) -> None:
        try:
            (self.logs / "pods.txt").write_text(self.kubectl("describe", "pods"))
            (self.logs / "events.txt").write_text(self.kubectl("events"))
        finally:
            for child in self._children:
                child.kill()
                child.wait()
            # Or the namespace would linger for the nodes' whole grace period.
            self.kubectl("delete", "statefulsets,deployments,pods", "--all", "--now")
            self.kubectl("delete", "namespace", self.name)

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return run([*self._kubectl, *arguments], stdin)

    def helm(self, *arguments: str) -> str:
        return run([*self._helm, *arguments])

    def spawn(self, log: str, *arguments: str, piped: bool = True) -> subprocess.Popen[str]:
        """A kubectl that lives no longer than the namespace. What is not piped goes to the log."""
        with (self.logs / f"{log}.log").open("a") as file:
            child = subprocess.Popen(
                [*self._kubectl, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if piped else file,
                stderr=file,
                text=True,
            )
        self._children.append(child)
        return child

    def create(self, manifest: str, **fields: str) -> None:
        text = Template((DATA / manifest).read_text()).substitute(fields)
        self.kubectl("create", "--filename=-", stdin=text)

    def get(self, *arguments: str) -> Json:
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def secret(self, name: str, key: str) -> str:
        return base64.b64decode(self.get("secret", name)["data"][key]).decode()

    def pods(self, selector: str) -> dict[str, Json]:
        pods = self.get("pods", f"--selector={selector}")["items"]
        for pod in filter(is_ready, pods):
            self._follow(pod["metadata"]["name"], pod["metadata"]["uid"])
        return {pod["metadata"]["name"]: pod for pod in pods}

    def _follow(self, pod: str, uid: str) -> None:
        """A pod's log goes when the pod does, so it is copied as it is written."""
        if uid not in self._followed:
            self._followed.add(uid)
            self.spawn(pod, "logs", "--follow", pod, piped=False)

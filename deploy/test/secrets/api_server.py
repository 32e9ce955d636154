"""A real API server with RBAC and no kubelet. The chart's Job runs here, as its service account."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

WATCHD = os.environ["WATCHD"]
START_SECONDS_MAX = 180
POLL_SECONDS = 0.2
ADMIN_TOKEN = "admin-of-this-test"
Json = Any


def run(*command: str | Path, stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextmanager
def running(log: Path, *command: str) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            yield process
        finally:
            process.kill()


class ApiServer:
    def __init__(self, stack: ExitStack) -> None:
        self.dir = Path(stack.enter_context(TemporaryDirectory()))
        self.port = free_port()
        self.config = self.dir / "kubeconfig"
        etcd = f"http://127.0.0.1:{free_port()}"
        key = self.dir / "127.0.0.1.key"
        run(WATCHD, "certificate", "issue", "--dir", self.dir, "127.0.0.1")
        (self.dir / "users").write_text(f"{ADMIN_TOKEN},admin,admin,system:masters\n")
        store = [
            f"--data-dir={self.dir}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
        ]
        server = [
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--tls-cert-file={self.dir}/127.0.0.1.crt",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={self.dir}/users",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            f"--service-account-key-file={self.dir}/127.0.0.1.crt",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.96.0.0/16",
        ]
        stack.enter_context(running(self.dir / "etcd.log", "etcd", *store))
        process = stack.enter_context(running(self.dir / "server.log", "kube-apiserver", *server))
        self._write_config()
        self.kubectl = ["kubectl", f"--kubeconfig={self.config}", f"--cache-dir={self.dir}/cache"]
        deadline = time.monotonic() + START_SECONDS_MAX
        ready = [*self.kubectl, "get", "--raw=/readyz"]
        while subprocess.run(ready, capture_output=True).returncode != 0:
            is_starting = process.poll() is None and time.monotonic() < deadline
            assert is_starting, (self.dir / "server.log").read_text()
            time.sleep(POLL_SECONDS)

    def _write_config(self) -> None:
        cluster = {
            "server": f"https://127.0.0.1:{self.port}",
            "certificate-authority": str(self.dir / "ca.crt"),
        }
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": ADMIN_TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.config.touch(mode=0o600)
        self.config.write_text(json.dumps(config))


class Namespace:
    def __init__(self, server: ApiServer, name: str) -> None:
        self.server = server
        self.name = name
        self.kubectl("create", "namespace", name)
        self.kubectl("label", "namespace", name, "pod-security.kubernetes.io/warn=restricted")

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        flags = [f"--namespace={self.name}", "--warnings-as-errors"]
        return run(*self.server.kubectl, *flags, *arguments, stdin=stdin)

    def get(self, *arguments: str) -> Json:
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def helm(self, *arguments: str) -> None:
        """Runs its Job too. If that fails, so does this, with the Job's log."""
        command = ["helm", f"--kubeconfig={self.server.config}", f"--namespace={self.name}"]
        failure = ""
        with subprocess.Popen(
            [*command, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as helm:
            while helm.poll() is None:
                failure += self.run_jobs()
                time.sleep(POLL_SECONDS)
            assert helm.returncode == 0, failure + helm.communicate()[1]

    def run_jobs(self) -> str:
        """Stands in for the Job controller and the kubelet. Returns the logs of those that fail."""
        failures = ""
        for job in self.get("jobs")["items"]:
            if job["status"] or "deletionTimestamp" in job["metadata"]:
                continue
            done = self._run_pod(job["spec"]["template"]["spec"])
            now = job["metadata"]["creationTimestamp"]
            status: Json = {"startTime": now}
            if done.returncode == 0:
                status |= {"completionTime": now, "succeeded": 1}
                kinds = ["SuccessCriteriaMet", "Complete"]
            else:
                failures += done.stderr
                kinds = ["FailureTarget", "Failed"]
            status["conditions"] = [{"type": kind, "status": "True"} for kind in kinds]
            patch = ["--subresource=status", "--type=merge", "-p", json.dumps({"status": status})]
            self.kubectl("patch", "job", job["metadata"]["name"], *patch)
        return failures

    def _run_pod(self, pod: Json) -> subprocess.CompletedProcess[str]:
        root = Path(mkdtemp(dir=self.server.dir))
        files = self.get("configmap", pod["volumes"][0]["configMap"]["name"])["data"] | {
            "token": self.kubectl("create", "token", pod["serviceAccountName"]),
            "ca.crt": (self.server.dir / "ca.crt").read_text(),
            "namespace": self.name,
        }
        for name, text in files.items():
            (root / name).write_text(text)
        container = pod["containers"][0]
        mount = container["volumeMounts"][0]["mountPath"]
        arguments = [argument.replace(mount, str(root)) for argument in container["args"]]
        variables = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self.server.port),
            "WATCHD_SERVICE_ACCOUNT_DIR": str(root),
        }
        return subprocess.run([WATCHD, *arguments], env=variables, capture_output=True, text=True)

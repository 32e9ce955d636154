"""The chart's authority, certificate and tokens are made once, and outlive every upgrade."""

import base64
import hashlib
import json
import shutil
import subprocess
import time
import tomllib
import unittest
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp

from api_server import POLL_SECONDS, WATCHD, ApiServer, Namespace, free_port, run, running

CHART = Path(__file__).parents[2] / "chart"
SOURCE = "--set=source.existingSecret=source"
BILLING = "--set-json=auth.tokens.billing=" + json.dumps(
    {"read": ['"Price List"', {"table": "t", "prefix": {"tenant id": "4'2"}}], "streams": 2000000}
)
NEW_HOST = "--set=tls.extraHosts={watchd.test}"
Secrets = dict[str, dict[str, str]]


def secrets_in(namespace: Namespace) -> Secrets:
    return {
        secret["metadata"]["name"]: {
            key: base64.b64decode(value).decode() for key, value in secret["data"].items()
        }
        for secret in namespace.get("secrets", "-l", "app.kubernetes.io/instance=watchd")["items"]
    }


def digests(secrets: Secrets) -> dict[str, str]:
    entries = tomllib.loads(secrets["watchd-tokens"]["tokens.toml"])["token"]
    return {entry["name"]: entry["sha256"] for entry in entries}


def upgrade(namespace: Namespace, *values: str, chart: Path = CHART) -> Secrets:
    namespace.helm("upgrade", "--install", "watchd", str(chart), SOURCE, *values)
    return secrets_in(namespace)


class SecretsTest(unittest.TestCase):
    server: ApiServer

    @classmethod
    def setUpClass(cls) -> None:
        cls.server = ApiServer(cls.enterClassContext(ExitStack()))

    def assert_a_member_runs_on(self, secrets: Secrets) -> None:
        root = Path(mkdtemp(dir=self.server.dir))
        for name, text in (secrets["watchd-tls"] | secrets["watchd-tokens"]).items():
            (root / name).write_text(text)
        run("openssl", "verify", "-x509_strict", "-CAfile", root / "ca.crt", root / "tls.crt")
        port = free_port()
        flags = [
            f"--listen=127.0.0.1:{port}",
            f"--data-dir={root}/data",
            f"--tls-ca={root}/ca.crt",
            f"--tls-cert={root}/tls.crt",
            f"--tls-key={root}/tls.key",
            f"--tokens={root}/tokens.toml",
        ]
        curl = ["curl", "--silent", "--fail", "--noproxy", "*", "--cacert", f"{root}/ca.crt"]
        curl += ["--oauth2-bearer", secrets["watchd-token-monitor"]["token"]]
        curl += [f"https://localhost:{port}/metrics"]
        with running(root / "log", WATCHD, "coordinator", *flags):
            deadline = time.monotonic() + 60
            while subprocess.run(curl, capture_output=True).returncode != 0:
                self.assertLess(time.monotonic(), deadline, (root / "log").read_text())
                time.sleep(POLL_SECONDS)

    def test_helm_keeps_them_and_a_revoked_secret_never_comes_back(self) -> None:
        namespace = Namespace(self.server, "fresh")
        first = upgrade(namespace, BILLING)
        self.assert_a_member_runs_on(first)
        billing = first["watchd-token-billing"]["token"]
        self.assertEqual(digests(first)["billing"], hashlib.sha256(billing.encode()).hexdigest())
        self.assertEqual(namespace.get("roles,rolebindings,jobs")["items"], [])
        self.assertEqual(upgrade(namespace, BILLING), first)

        self.assertEqual(digests(upgrade(namespace)).keys(), {"admin", "monitor"})
        namespace.helm("rollback", "watchd")
        again = secrets_in(namespace)
        self.assertNotEqual(digests(again)["billing"], digests(first)["billing"])
        self.assertEqual(digests(again)["admin"], digests(first)["admin"])

        with self.assertRaisesRegex(AssertionError, "`wal-budget`"):
            upgrade(namespace, BILLING, "--set=node.settings.wal-budget=plenty")
        namespace.kubectl("delete", "secret", "watchd-ca")
        with self.assertRaisesRegex(AssertionError, "watchd-ca is gone"):
            upgrade(namespace, BILLING)
        self.assertEqual(secrets_in(namespace)["watchd-tls"], first["watchd-tls"])

    def test_those_that_were_among_the_manifests_are_kept(self) -> None:
        older = self.server.dir / "older"
        shutil.copytree(CHART, older, ignore=shutil.ignore_patterns("secrets-job.yaml"))
        templates = Path(__file__).parent / "older-chart"
        shutil.copytree(templates, older / "templates", dirs_exist_ok=True)
        namespace = Namespace(self.server, "older")
        before = upgrade(namespace, BILLING, chart=older)

        after = upgrade(namespace, BILLING)
        self.assertEqual(digests(after), digests(before))
        self.assertEqual(after | {"watchd-tokens": {}}, before | {"watchd-tokens": {}})

        renewed = upgrade(namespace, BILLING, NEW_HOST)
        self.assertNotEqual(renewed["watchd-tls"]["tls.crt"], before["watchd-tls"]["tls.crt"])
        self.assertEqual(renewed["watchd-tls"]["ca.crt"], before["watchd-tls"]["ca.crt"])
        self.assert_a_member_runs_on(renewed)

    def test_renderings_that_are_applied_keep_them_and_reach_no_other_secret(self) -> None:
        namespace = Namespace(self.server, "rendered")

        def apply() -> Secrets:
            manifests = run("helm", "template", "watchd", CHART, "--namespace=rendered", SOURCE)
            namespace.kubectl("apply", "--filename=-", stdin=manifests)
            self.assertEqual(namespace.run_jobs(), "")
            namespace.kubectl("delete", "job", "watchd-secrets")
            return secrets_in(namespace)

        first = apply()
        self.assertIn("watchd-ca", first)
        self.assertEqual(apply(), first)
        as_job = "--as=system:serviceaccount:rendered:watchd-secrets"
        namespace.kubectl("create", "secret", "generic", "source")
        for attempt in ["get secret source", "get secrets", "create secret generic other"]:
            with self.assertRaisesRegex(AssertionError, "forbidden"):
                namespace.kubectl(as_job, *attempt.split())

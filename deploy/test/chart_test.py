"""Renders the chart with good values, and with bad ones."""

import base64
import hashlib
import json
import re
import subprocess
import tomllib
import unittest
from pathlib import Path
from typing import Any

CHART = Path(__file__).parents[1] / "chart"
Values = dict[str, Any]
MONITORING = {part: {"enabled": True} for part in ["podMonitor", "rules", "dashboard"]}


def helm_template(values: Values, release: str = "watchd") -> subprocess.CompletedProcess[str]:
    text = json.dumps({"source": {"existingSecret": "source"}} | values)
    command = ["helm", "template", release, str(CHART), "--namespace=prod", "--values=-"]
    return subprocess.run(command, input=text, capture_output=True, text=True)


def render(values: Values) -> dict[str, str]:
    """Each manifest's text, by KIND/NAME."""
    done = helm_template(values)
    assert done.returncode == 0, done.stderr
    manifests = done.stdout.split("---\n")[1:]
    return {f"{field(each, 'kind')}/{field(each, 'name')}": each for each in manifests}


def field(manifest: str, key: str) -> str:
    """The first value under this key."""
    return str(re.findall(rf"^ *{re.escape(key)}: (.+)$", manifest, re.MULTILINE)[0])


def secret(manifest: str, key: str) -> str:
    return base64.b64decode(field(manifest, key)).decode()


def settings(manifests: dict[str, str], role: str) -> Any:
    return tomllib.loads(manifests[f"ConfigMap/watchd-{role}"].partition("watchd.toml: |")[2])[role]


class ChartTest(unittest.TestCase):
    def test_the_source_is_enough_for_a_secured_cluster(self) -> None:
        manifests = render({})
        self.assertIn("Secret/watchd-tls", manifests)
        for role in ["coordinator", "node"]:
            self.assertIn(f"PodDisruptionBudget/watchd-{role}", manifests)
            self.assertIn("tokens", settings(manifests, role))
            self.assertNotIn("watchd-ca", manifests[f"StatefulSet/watchd-{role}"])
        peers = settings(manifests, "coordinator")["peers"]
        self.assertEqual(peers, settings(manifests, "node")["coordinators"])
        self.assertEqual(
            peers[2:], ["watchd-coordinator-2.watchd-coordinator.prod.svc.cluster.local:7401"]
        )

    def test_tokens_keep_their_grants_and_the_file_has_only_hashes(self) -> None:
        reads = ['"Price List"', {"table": "grants", "prefix": {"tenant id": "4<2"}}]
        made = {"read": reads, "groups": ["billing"], "streams": 2_000_000}
        brought = {"monitor": True, "sha256": "ab" * 32}
        tokens = {"admin": None, "monitor": None, "made": made, "brought": brought}
        manifests = render({"auth": {"tokens": tokens}})
        token = secret(manifests["Secret/watchd-token-made"], "token")
        digest = hashlib.sha256(token.encode()).hexdigest()
        file = tomllib.loads(secret(manifests["Secret/watchd-tokens"], "tokens.toml"))
        expected = [brought | {"name": "brought"}, made | {"name": "made", "sha256": digest}]
        self.assertEqual(file["token"], expected)
        self.assertIsInstance(file["token"][1]["streams"], int)
        self.assertNotIn("Secret/watchd-token-brought", manifests)

    def test_only_a_sets_own_settings_restart_it(self) -> None:
        before = render({})
        given = {"key": ["a=b"], "wal-budget": "8GiB"}
        after = render({"node": {"settings": given}, "coordinator": {"replicas": 5}})
        self.assertLessEqual(given.keys(), settings(after, "node").keys())
        for role, restarts in [("node", True), ("coordinator", False)]:
            name = f"StatefulSet/watchd-{role}"
            old, new = (field(each[name], "checksum/settings") for each in [before, after])
            self.assertEqual(old != new, restarts)

    def test_with_outside_secrets_every_rendering_is_the_same(self) -> None:
        for tls in [{"existingSecret": "own"}, {"issuerRef": {"name": "ca", "kind": "Issuer"}}]:
            values = {
                "tls": tls,
                "auth": {"existingSecret": "tokens"},
                "authz": {"enabled": True, "tokenSecret": "authz"},
                "monitoring": {"podMonitor": {"enabled": True, "tokenSecret": "monitor"}},
            }
            manifests = render(values)
            self.assertEqual(manifests, render(values))
            self.assertFalse([name for name in manifests if name.startswith("Secret/")])

    def test_monitoring_carries_the_shipped_files(self) -> None:
        rules = {"enabled": True, "runbookUrl": "https://example.com/runbook"}
        manifests = render({"monitoring": MONITORING | {"rules": rules}})
        alerts = (CHART / "files/alerts.yaml").read_text().count("- alert:")
        self.assertEqual(manifests["PrometheusRule/watchd"].count("example.com/runbook#"), alerts)
        dashboard = manifests["ConfigMap/watchd-dashboard"].partition("watchd.json: |")[2]
        shipped = (CHART / "files/dashboard.json").read_text()
        self.assertEqual(json.loads(dashboard), json.loads(shipped))

    def test_scheduling_values_reach_every_pod(self) -> None:
        pod = {
            "nodeSelector": {"pool": "marker"},
            "tolerations": [{"key": "marker"}],
            "affinity": {"nodeAffinity": {"marker": {}}},
            "priorityClassName": "marker",
            "podLabels": {"team": "marker"},
            "podAnnotations": {"note": "marker"},
            "extraEnv": [{"name": "WATCHD_LOG", "value": "marker"}],
        }
        shared = {"imagePullSecrets": [{"name": "marker"}], "serviceAccountName": "marker"}
        manifests = render(
            {"coordinator": pod, "node": pod, "authz": pod | {"enabled": True}, **shared}
        )
        for name in ["StatefulSet/watchd-coordinator", "StatefulSet/watchd-node"]:
            self.assertEqual(manifests[name].count("marker"), len(pod) + len(shared))
        self.assertEqual(manifests["Deployment/watchd-authz"].count("marker"), len(pod | shared))

    def test_bad_values_are_refused_by_name(self) -> None:
        def token(grants: Values, name: str = "app") -> Values:
            return {"auth": {"tokens": {name: grants}}}

        cases: list[tuple[str, Values]] = [
            ("source.existingSecret", {"source": {}}),
            ("nodes", {"nodes": {"replicas": 5}}),
            ("replicas", {"coordinator": {"replicas": 2}}),
            ("replicas", {"node": {"replicas": 0}}),
            ("size", {"node": {"storage": {"size": "20GB"}}}),
            ("wal_budget", {"node": {"settings": {"wal_budget": "8GiB"}}}),
            ("node.settings.listen", {"node": {"settings": {"listen": "0.0.0.0:1"}}}),
            ("only one", {"tls": {"existingSecret": "own", "issuerRef": {"name": "ca"}}}),
            ("raed", token({"raed": ["plans"]})),
            ("prefix", token({"read": [{"table": "plans"}]})),
            ("app", token({"streams": 5})),
            ("sha256", token({"admin": True, "sha256": "hunter2"})),
            ("My_App", token({"admin": True}, name="My_App")),
            ("authz.tokenSecret", {"auth": {"existingSecret": "own"}, "authz": {"enabled": True}}),
            ("tokenSecret", {"auth": {"tokens": {"monitor": None}}, "monitoring": MONITORING}),
        ]
        for complaint, values in cases:
            with self.subTest(values):
                done = helm_template(values)
                self.assertNotEqual(done.returncode, 0)
                self.assertIn(complaint, done.stderr)
        self.assertIn("40 characters", helm_template({}, release="a" * 34).stderr)

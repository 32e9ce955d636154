"""Asks the example's replicas, through the API server's proxy."""

import json
import random
import re

from namespace import Namespace
from source import Source
from verdict import require


def check_revocation(namespace: Namespace, source: Source, pods: list[str]) -> None:
    """Every replica denies as soon as a membership is revoked, and allows once it is back."""
    tenant = random.randint(1, 100)
    for allowed, change in [
        (False, f"DELETE FROM memberships WHERE tenant = {tenant}"),
        (True, f"INSERT INTO memberships VALUES (DEFAULT, {tenant}, 'ada', 'finance')"),
    ]:
        source.sql(change)
        version = namespace.kubectl("create", "--raw", _url(namespace, pods[0], "token"), "-f-")
        question = f"tenants/{tenant}/check?user=ada&resource=ledger&after={version}"
        for pod in pods:
            answer = json.loads(namespace.kubectl("get", "--raw", _url(namespace, pod, question)))
            require(answer["allowed"] == allowed, f"Fresh: after `{change}`, {pod} said {answer}")


def check_no_resync(namespace: Namespace, pods: list[str]) -> None:
    for pod in pods:
        metrics = namespace.kubectl("get", "--raw", _url(namespace, pod, "metrics"))
        counts = dict(re.findall(r'watchd_sdk_resyncs_total\{reason="(\w+)"\} (\d+)', metrics))
        reasons = {reason for reason, count in counts.items() if int(count)}
        require(counts, f"{pod} does not count its resyncs")
        require(reasons <= {"initial", "selection_widened"}, f"No resync: {pod} had {reasons}")


def _url(namespace: Namespace, pod: str, path: str) -> str:
    return f"/api/v1/namespaces/{namespace.name}/pods/{pod}:8080/proxy/{path}"

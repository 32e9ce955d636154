"""Calls a member as the chart's PodMonitor has Prometheus do: by address, expecting a name."""

import http.client
import re
import socket
import ssl

from namespace import Namespace
from verdict import CommandError


def metrics_status(namespace: Namespace, pod: str, server_name: str, token: str | None) -> int:
    """The HTTP status of /metrics. It is an error if the certificate lacks the name."""
    tls = ssl.create_default_context(cadata=namespace.secret("watchd-tls", "ca.crt"))
    port = 7400 if "node" in pod else 7401
    forward = namespace.spawn("port-forward", "port-forward", pod, f":{port}")
    try:
        assert forward.stdout
        local = re.search(r"127\.0\.0\.1:(\d+)", forward.stdout.readline())
        if not local:
            raise CommandError(f"forwarding to {pod}", "see port-forward.log")
        connection = http.client.HTTPConnection(server_name)
        plain = socket.create_connection(("127.0.0.1", int(local[1])), timeout=30)
        with tls.wrap_socket(plain, server_hostname=server_name) as connection.sock:
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            connection.request("GET", "/metrics", headers=headers)
            return connection.getresponse().status
    except OSError as error:
        raise CommandError(f"calling {pod}", str(error)) from error
    finally:
        forward.kill()

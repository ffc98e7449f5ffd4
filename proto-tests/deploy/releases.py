"""Helm releases of the chart, and the pods that an application's team would write."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from cluster import PATIENCE, ROOT, Json, create, get, until
from kubelet import run_to_completion

CHART = ROOT / "deploy/helm/snowshed"
REQUIRED: Json = {"image": {"repository": "registry.example.com/snowshed"}, "upstream": "redis://redis:6379"}
LABEL = {"snowshed/inject": "enabled"}
APPLICATION = {"name": "app", "image": "app"} | {
    "securityContext": {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
}


def deploy(namespace: str, values: Json, *options: str, name: str = "snowshed", chart: Path = CHART) -> None:
    """Installs or upgrades a release, and runs its hook's pod, whose log is added to any error."""
    with tempfile.NamedTemporaryFile("w") as file, tempfile.TemporaryFile("w+") as output:
        json.dump(values, file)
        file.flush()
        command = ["helm", "upgrade", "--install", name, str(chart), "--namespace", namespace]
        command += ["--values", file.name, "--timeout", f"{PATIENCE}s", *options]
        logs = ""
        with subprocess.Popen(command, stdout=output, stderr=output) as helm:
            while helm.poll() is None:
                pending = [
                    "--selector=app.kubernetes.io/name=snowshed",
                    "--field-selector=status.phase=Pending",
                ]
                logs += "".join(map(run_to_completion, get(namespace, "pods", "-A", *pending)["items"]))
                time.sleep(0.2)
        if helm.returncode:
            output.seek(0)
            raise RuntimeError(output.read() + logs)


def template(
    labels: dict[str, str] = LABEL, annotations: dict[str, str] | None = None, **spec: object
) -> Json:
    metadata = {"labels": labels, "annotations": annotations or {}}
    return {"metadata": metadata, "spec": {"containers": [APPLICATION]} | spec}


def admit(namespace: str, pod: Json) -> Json:
    """The pod as the API server would store it."""
    metadata = pod["metadata"] | {"name": "app"}
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod["spec"]}
    return create(namespace, manifest, "--dry-run=server")


def sidecars(pod: Json) -> list[Json]:
    return [it for it in pod["spec"].get("initContainers", []) if it["name"] == "snowshed"]


def await_injection(namespace: str, labels: dict[str, str] = LABEL) -> None:
    """The API server takes a moment to compile a new policy."""
    until("the policy to take effect", lambda: sidecars(admit(namespace, template(labels))))


def pod_of(namespace: str, selector: str) -> Json:
    """A pod that a controller has made."""
    pod: Json = until(f"a pod with {selector}", lambda: get(namespace, "pods", "-l", selector)["items"])[0]
    return pod


def variables(container: Json) -> dict[str, str]:
    return {it["name"]: it["value"] for it in container["env"]}

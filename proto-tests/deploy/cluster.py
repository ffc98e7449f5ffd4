"""A real Kubernetes control plane on loopback. It has no node, so its pods are admitted but never started."""

import json
import secrets
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

Json = dict[str, Any]
T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 90


def until(what: str, probe: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain for {what}")
        time.sleep(0.2)
    return found


def run(*command: str | Path, stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, capture_output=True, timeout=PATIENCE).returncode == 0


def serve(stack: ExitStack, folder: Path, command: str) -> None:
    """Runs a server until the stack closes, with its log in the folder."""
    words = command.split()
    log = stack.enter_context((folder / f"{Path(words[0]).name}.log").open("w"))
    server = stack.enter_context(subprocess.Popen(words, cwd=folder, stdout=log, stderr=log))
    stack.callback(server.kill)


def start(stack: ExitStack, folder: Path) -> None:
    """Starts the control plane, and writes its address to the file that KUBECONFIG names."""
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    serve(stack, folder, "etcd --data-dir etcd")
    serve(
        stack,
        folder,
        """kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir . --token-auth-file tokens.csv
        --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none
        --service-cluster-ip-range 10.0.0.0/24 --service-account-issuer https://kubernetes.default.svc
        --service-account-key-file accounts.key --service-account-signing-key-file accounts.key
        --authorization-mode RBAC --feature-gates MutatingAdmissionPolicy=true
        --runtime-config admissionregistration.k8s.io/v1beta1=true""",
    )
    server = ["--server=https://127.0.0.1:6443", f"--certificate-authority={folder}/apiserver.crt"]
    kubectl("config", "set-cluster", "test", *server)
    kubectl("config", "set-credentials", "admin", f"--token={token}")
    kubectl("config", "set-context", "test", "--cluster=test", "--user=admin")
    kubectl("config", "use-context", "test")
    until("the API server", lambda: succeeds("kubectl", "get", "--raw", "/readyz"))
    (folder / "controllers.conf").write_text(kubectl("config", "view", "--raw", "--flatten"))
    serve(
        stack,
        folder,
        """kube-controller-manager --kubeconfig controllers.conf --secure-port 0 --leader-elect=false
        --controllers deployment,replicaset,job,serviceaccount""",
    )


def kubectl(*arguments: str | Path, stdin: str = "") -> str:
    return run("kubectl", *arguments, stdin=stdin)


def get(namespace: str, *what: str) -> Json:
    found: Json = json.loads(kubectl("get", "--namespace", namespace, "--output=json", *what))
    return found


def create(namespace: str, manifest: Json, *options: str) -> Json:
    """Returns the object as it was admitted."""
    command = ["create", "--namespace", namespace, "--output=json", "--filename=-", *options]
    admitted: Json = json.loads(kubectl(*command, stdin=json.dumps(manifest)))
    return admitted


def create_namespace(name: str, level: str = "restricted") -> None:
    metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": level}}
    create(name, {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    until("its service account", lambda: get(name, "serviceaccounts")["items"])


def create_secret(namespace: str, name: str, data: dict[str, str]) -> None:
    create(namespace, {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})


def declare_monitoring_kind(kind: str) -> None:
    """Stands in for one of the Prometheus Operator's definitions, without its schema."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
    create("default", definition)
    until(kind, lambda: succeeds("kubectl", "get", plural))

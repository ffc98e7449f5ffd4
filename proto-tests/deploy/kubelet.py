"""Does the kubelet's part for snowshed's containers, with the built binary in place of the image.

The binary runs in a read-only sandbox that holds only the system's libraries and the pod's volumes.
Its user, arguments, environment and mounts are those of the admitted container.
"""

import base64
import json
import os
import re
import signal
import subprocess
import tempfile
import urllib.request
from functools import partial
from pathlib import Path

from cluster import PATIENCE, ROOT, Json, get, kubectl, until

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
IMAGE_ENV = dict(re.findall(r"^ENV (\w+)=(.*)", DOCKERFILE, re.MULTILINE))
[ENTRYPOINT] = json.loads(re.findall(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[0])


def fetch(port: int, path: str, token: str = "") -> str | None:
    """The page, or None if the request failed."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10) as reply:
            return str(reply.read().decode())
    except OSError:
        return None


class Container:
    def __init__(self, pod: Json, spec: Json) -> None:
        self.pod, self.spec = pod, spec
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        self.sync_volumes()
        (self.folder / "hosts").write_text("127.0.0.1 redis\n")
        sandbox = [
            "bwrap",
            "--unshare-user",
            "--uid",
            str(spec["securityContext"]["runAsUser"]),
            "--clearenv",
        ]
        for libraries in ("/lib", "/lib64", "/usr/lib"):
            sandbox += ["--ro-bind-try", libraries, libraries]
        sandbox += ["--ro-bind", os.environ["SNOWSHED"], ENTRYPOINT]
        sandbox += ["--ro-bind", str(self.folder / "hosts"), "/etc/hosts"]
        for mount in spec["volumeMounts"]:
            sandbox += ["--ro-bind", str(self.folder / mount["name"]), mount["mountPath"]]
        for name, value in (IMAGE_ENV | {it["name"]: it["value"] for it in spec["env"]}).items():
            sandbox += ["--setenv", name, value]
        command = [*sandbox, "--remount-ro", "/", *spec.get("command", [ENTRYPOINT]), *spec.get("args", [])]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def __enter__(self) -> "Container":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self.process.poll() is None:
            self.send(signal.SIGKILL)
        self.process.wait(PATIENCE)
        if failure:
            print(self.log())
        self.scratch.cleanup()

    def log(self) -> str:
        return (self.folder / "log").read_text()

    def send(self, number: signal.Signals) -> None:
        """The sandbox passes no signal on, so this goes to its child."""
        pid = self.process.pid
        os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), number)

    def await_probes(self) -> None:
        def passes(probe: Json) -> bool:
            assert self.process.poll() is None, "the container has exited"
            return fetch(probe["port"], probe["path"]) is not None

        for name in ("startupProbe", "readinessProbe", "livenessProbe"):
            until(name, partial(passes, self.spec[name]["httpGet"]))

    def sync_volumes(self) -> None:
        """Like the kubelet, this writes each volume to a new hidden folder and repoints `..data` to it."""
        for volume in self.pod["spec"]["volumes"]:
            mounted = self.folder / volume["name"]
            mounted.mkdir(exist_ok=True)
            version, files = Path(tempfile.mkdtemp(prefix="..", dir=mounted)), self.files_of(volume)
            for name, contents in files.items():
                (version / name).write_bytes(contents)
            (mounted / "..data_tmp").symlink_to(version.name)
            (mounted / "..data_tmp").replace(mounted / "..data")
            for name in files.keys() - os.listdir(mounted):
                (mounted / name).symlink_to(f"..data/{name}")

    def files_of(self, volume: Json) -> dict[str, bytes]:
        metadata = self.pod["metadata"]
        match volume:
            case {"configMap": {"name": name}}:
                data = get(metadata["namespace"], "configmap", name)["data"]
                return {key: text.encode() for key, text in data.items()}
            case {"secret": {"secretName": name}}:
                data = get(metadata["namespace"], "secret", name)["data"]
                return {key: base64.b64decode(text) for key, text in data.items()}
            case {"downwardAPI": {"items": items}}:
                keys = {item["path"]: item["fieldRef"]["fieldPath"].split("'")[1] for item in items}
                return {path: metadata["annotations"][key].encode() for path, key in keys.items()}
        # The service account's token, which snowshed does not read.
        assert volume["name"].startswith("kube-api-access-"), volume
        return {}


def run_to_completion(pod: Json) -> str:
    """Runs each of the pod's containers, reports the pod's phase, and returns their logs."""
    logs, phase = "", "Succeeded"
    for spec in pod["spec"]["containers"]:
        with Container(pod, spec) as container:
            if container.process.wait(PATIENCE):
                phase = "Failed"
            logs += container.log()
    name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
    status = json.dumps({"status": {"phase": phase}})
    kubectl("patch", "pod", name, "--namespace", namespace, "--subresource=status", "--patch", status)
    return logs

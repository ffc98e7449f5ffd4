"""The chart and the Kustomize component on a real API server. scripts/check-deploy.sh runs this."""

import json
import os
import re
import signal
import tempfile
import unittest
from contextlib import ExitStack
from pathlib import Path

import cluster
from cluster import PATIENCE, ROOT, Json, create, create_namespace, create_secret, get, kubectl, run, until
from kubelet import Container, fetch
from releases import (
    APPLICATION,
    CHART,
    LABEL,
    REQUIRED,
    admit,
    await_injection,
    deploy,
    pod_of,
    sidecars,
    template,
    variables,
)

PASSWORD = "redis-secret"
SECRET = {"redis-password": PASSWORD, "admin-token": "admin-secret"}
LOGIN = ["--pass", PASSWORD, "--no-auth-warning"]
# No read gives up, however busy the machine is.
PATIENT_RULE = '[[rule]]\nmatch = "cache:*"\nwait = "60s"\nlease = "60s"\n'


def setUpModule() -> None:
    stack = unittest.enterModuleContext(ExitStack())
    folder = Path(os.environ["KUBECONFIG"]).parent
    cluster.serve(stack, folder, f"{os.environ['REDIS_SERVER']} --bind 127.0.0.1 --requirepass {PASSWORD}")
    cluster.start(stack, folder)


def ask(*command: str) -> str:
    return run("redis-cli", "-p", "6380", *LOGIN, *command)


def queries_in_a_stampede(key: str) -> int:
    return int(run(ROOT / "proto-tests/deploy/stampede.sh", key, "-p", "6380", *LOGIN))


def start(pod: Json) -> Container:
    [sidecar] = sidecars(pod)
    return Container(pod, sidecar)


class Admission(unittest.TestCase):
    """One release in `platform` serves two other namespaces."""

    @classmethod
    def setUpClass(cls) -> None:
        for namespace in ("platform", "shop", "elsewhere"):
            create_namespace(namespace)
        create_namespace("system", "privileged")
        values = {
            "image": REQUIRED["image"] | {"pullSecrets": ["registry"]},
            "namespaces": ["shop", "system"],
            "preset": "django",
            "env": {"SNOWSHED_MAX_CLIENTS": 1000000, "NOTE": 'a "quoted" \\ <é>\n'},
            "ruleSets": {"pages": {"protect": ["page:*"], "observe": False}},
        }
        deploy("platform", REQUIRED | values)
        await_injection("shop")

    def test_a_labelled_pod_gets_a_native_sidecar_before_its_own_init_containers(self) -> None:
        migration = APPLICATION | {"name": "migrate"}
        pod = admit("shop", template(initContainers=[migration], imagePullSecrets=[{"name": "own"}]))
        sidecar, other = pod["spec"]["initContainers"]
        self.assertEqual((sidecar["name"], sidecar["restartPolicy"]), ("snowshed", "Always"))
        self.assertEqual(other["name"], "migrate")
        version = run(os.environ["SNOWSHED"], "--version").split()[1]
        self.assertEqual(sidecar["image"], f"registry.example.com/snowshed:{version}")
        self.assertEqual(variables(sidecar)["SNOWSHED_MAX_CLIENTS"], "1000000")
        self.assertEqual(variables(sidecar)["NOTE"], 'a "quoted" \\ <é>\n')
        self.assertEqual(pod["spec"]["imagePullSecrets"], [{"name": "own"}, {"name": "registry"}])
        self.assertNotIn("annotations", pod["metadata"])

    def test_other_pods_are_left_alone(self) -> None:
        other_release = {"snowshed/inject": "other"}
        for namespace, labels in (("shop", {}), ("shop", other_release), ("elsewhere", LABEL)):
            with self.subTest(namespace=namespace, labels=labels):
                self.assertNotIn("snowshed", json.dumps(admit(namespace, template(labels))["spec"]))

    def test_the_restricted_level_is_really_enforced(self) -> None:
        with self.assertRaisesRegex(RuntimeError, "violates PodSecurity"):
            admit("shop", template(containers=[{"name": "app", "image": "app"}]))

    def test_injecting_twice_changes_nothing(self) -> None:
        once = admit("shop", template())
        twice = admit("shop", template(**once["spec"]))
        self.assertEqual(twice["spec"], once["spec"])
        self.assertNotIn("annotations", twice["metadata"])

    def test_annotations_choose_rules_a_secret_and_resources(self) -> None:
        create_secret("shop", "own", SECRET)
        asked = {"rules": "pages", "secret": "own", "memory-limit": "1Gi", "cpu-request": "250m"}
        pod = admit("shop", template(annotations={f"snowshed/{name}": it for name, it in asked.items()}))
        resources = {"limits": {"memory": "1Gi"}, "requests": {"cpu": "250m", "memory": "16Mi"}}
        self.assertEqual(sidecars(pod)[0]["resources"], resources)
        with start(pod) as sidecar:
            sidecar.await_probes()
            self.assertIn(r"protecting \"page:*\"", sidecar.log())
            self.assertNotIn("observing", sidecar.log())
            password_file = variables(sidecar.spec)["SNOWSHED_UPSTREAM_PASSWORD_FILE"]
            self.assertEqual(password_file, "/run/secrets/snowshed/redis-password")
        self.assertIn("own", [it.get("secret", {}).get("secretName") for it in pod["spec"]["volumes"]])

    def test_a_wrong_annotation_is_ignored_with_a_warning(self) -> None:
        [usual] = sidecars(admit("shop", template(automountServiceAccountToken=False)))
        mistakes = [("secret", "Not a name"), ("secret", ""), ("memory-limit", "lots")]
        mistakes += [("memory-limit", "1Mi"), ("memory-request", "1Gi"), ("cpu-request", "-1")]
        for name, value in mistakes:
            with self.subTest(name=name, value=value):
                annotations = {f"snowshed/{name}": value}
                pod = admit("shop", template(LABEL, annotations, automountServiceAccountToken=False))
                self.assertEqual(sidecars(pod), [usual])
                self.assertIn("ignored", pod["metadata"]["annotations"]["snowshed/warning"])

    def test_unknown_rules_give_a_sidecar_that_protects_nothing(self) -> None:
        pod = admit("shop", template(annotations={"snowshed/rules": "../pagse"}))
        self.assertIn("names no rule set", pod["metadata"]["annotations"]["snowshed/warning"])
        with start(pod) as sidecar:
            sidecar.await_probes()
            self.assertIn("snowshed_rules:0", ask("INFO", "snowshed"))

    def test_a_pod_that_cannot_have_the_sidecar_is_admitted_without(self) -> None:
        plain = [{"name": "app", "image": "app"}]
        pods = {
            "network": template(hostNetwork=True),
            "Windows": template(os={"name": "windows"}, containers=plain),
            "volume": template(volumes=[{"name": "snowshed-config", "emptyDir": {}}]),
            "static": template(LABEL, {"kubernetes.io/config.mirror": "hash"}, nodeName="node"),
        }
        for reason, pod in pods.items():
            with self.subTest(reason):
                admitted = admit("system", pod)
                self.assertEqual(sidecars(admitted), [])
                self.assertIn(reason, admitted["metadata"]["annotations"]["snowshed/warning"])

    def test_the_sidecar_shares_the_resources_of_a_pod_that_has_its_own(self) -> None:
        pod = admit("shop", template(resources={"limits": {"memory": "64Mi", "cpu": "50m"}}))
        self.assertEqual(sidecars(pod)[0]["resources"], {})

    def test_a_job_gets_a_sidecar_that_ends_cleanly_when_told_to(self) -> None:
        spec = {"template": template(restartPolicy="Never")}
        create("shop", {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": spec})
        pod = pod_of("shop", "job-name=job")
        # A Job waits for these containers only. The kubelet then stops the native sidecars.
        self.assertEqual([it["name"] for it in pod["spec"]["containers"]], ["app"])
        with start(pod) as sidecar:
            sidecar.await_probes()
            sidecar.send(signal.SIGTERM)
            self.assertEqual(sidecar.process.wait(PATIENCE), 0)


class Releases(unittest.TestCase):
    def test_install_observe_protect_survive_a_bad_file_and_remove(self) -> None:
        create_namespace("site")
        create_secret("site", "redis", SECRET)
        secret = {"name": "redis", "adminTokenKey": "admin-token"}
        as_saved_on_windows = "\ufeff" + PATIENT_RULE.replace("\n", "\r\n")
        deploy("site", REQUIRED | {"preset": "rails", "secret": secret, "config": as_saved_on_windows})
        await_injection("site")
        spec = {"selector": {"matchLabels": LABEL}, "template": template()}
        create(
            "site", {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "app"}, "spec": spec}
        )

        with start(pod_of("site", "snowshed/inject")) as sidecar:
            sidecar.await_probes()
            self.assertIn("only observing", sidecar.log())
            self.assertGreater(queries_in_a_stampede("cache:observed"), 1)
            self.assertIsNone(fetch(9380, "/api/fleet"))
            self.assertIsNotNone(fetch(9380, "/api/fleet", SECRET["admin-token"]))

            deploy("site", {}, "--reuse-values", "--set", "observe=false")
            sidecar.sync_volumes()
            until("the reload", lambda: "the changed files are in use" in sidecar.log())
            self.assertEqual(queries_in_a_stampede("cache:protected"), 1)

            bad, before = PATIENT_RULE + 'stael = "60s"', get("site", "configmap", "snowshed-config")["data"]
            with self.assertRaisesRegex(RuntimeError, "stael"):
                deploy("site", {"config": bad}, "--reuse-values")
            self.assertEqual(get("site", "configmap", "snowshed-config")["data"], before)

            deploy("site", {"config": bad, "checkRules": False}, "--reuse-values")
            sidecar.sync_volumes()
            until("the fleet's view of the refusal", lambda: "stael" in ask("SNOWSHED", "FLEET"))
            self.assertEqual(queries_in_a_stampede("cache:still-protected"), 1)
            sidecar.await_probes()

        run("helm", "uninstall", "snowshed", "--namespace", "site")
        until("injection to end", lambda: not sidecars(admit("site", template())))
        left = kubectl("get", "-n", "site", "-o", "name", "configmaps,mutatingadmissionpolicies")
        self.assertNotRegex(left, r"snowshed-config|snowshed\.site")

    def test_monitoring_is_made_from_the_files_in_deploy(self) -> None:
        create_namespace("watched")
        for kind in ("PodMonitor", "PrometheusRule"):
            cluster.declare_monitoring_kind(kind)
        on = {"enabled": True, "labels": {"release": "prometheus"}}
        deploy("watched", REQUIRED | {"protect": "cache:*", "podMonitor": on, "alerts": on, "dashboard": on})

        dashboard = get("watched", "configmaps", "-l", "grafana_dashboard=1")["items"][0]["data"]
        self.assertEqual(dashboard, {"snowshed.json": (ROOT / "deploy/grafana/dashboard.json").read_text()})
        alerts = get("watched", "prometheusrules", "-l", "release=prometheus")["items"][0]["spec"]
        self.assertEqual(
            [rule["alert"] for group in alerts["groups"] for rule in group["rules"] if "alert" in rule],
            re.findall(r"- alert: (\w+)", (ROOT / "deploy/prometheus/alerts.yml").read_text()),
        )
        with tempfile.NamedTemporaryFile("w") as file:
            print(json.dumps(alerts), file=file, flush=True)
            run("promtool", "check", "rules", file.name)

        await_injection("watched")
        monitor = get("watched", "podmonitor", "snowshed")["spec"]
        [endpoint] = monitor["podMetricsEndpoints"]
        with start(admit("watched", template(monitor["selector"]["matchLabels"]))) as sidecar:
            sidecar.await_probes()
            [port] = [it["containerPort"] for it in sidecar.spec["ports"] if it["name"] == endpoint["port"]]
            self.assertIn("snowshed_build_info", fetch(port, endpoint["path"]) or "")

    def test_wrong_values_are_refused_by_name(self) -> None:
        mistakes: list[tuple[Json, str]] = [
            ({"upstream": ""}, "Set upstream"),
            ({"upstream": "redis:6379"}, "/upstream"),
            ({"upstream": "redis://:hunter2@redis"}, "must hold no password"),
            ({"image": {"repository": ""}}, "Set image.repository"),
            ({"presets": "django"}, "presets"),
            ({"observe": "no"}, "/observe"),
            ({"ruleSets": {"none": {}}}, "none"),
            ({"resources": {"limits": {"memory": "lots"}}}, "/resources/limits/memory"),
            ({"preset": "djnago"}, "django"),
        ]
        create_namespace("mistakes")
        for number, (values, message) in enumerate(mistakes):
            with self.subTest(values), self.assertRaisesRegex(RuntimeError, message):
                deploy("mistakes", REQUIRED | values, name=f"attempt-{number}")


class OlderClusters(unittest.TestCase):
    def test_the_manuals_parent_chart_includes_the_sidecar(self) -> None:
        create_namespace("parent", "baseline")
        blocks = re.findall(
            r"```yaml\n# (\S+)\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL
        )
        chart = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (chart / "templates").mkdir()
        for name, text in blocks:
            (chart / name).write_text(text.replace("../snowshed/deploy/helm/snowshed", str(CHART)))
        run("helm", "dependency", "update", chart)
        deploy("parent", {}, name="shop", chart=chart)
        with start(pod_of("parent", "app=shop")) as sidecar:
            sidecar.await_probes()
            self.assertIn("only observing", sidecar.log())
            self.assertEqual(ask("PING"), "PONG\n")

    def test_the_kustomize_example_runs(self) -> None:
        create_namespace("kustomized", "baseline")
        create_secret("kustomized", "snowshed", SECRET)
        kubectl("apply", "--namespace", "kustomized", "--kustomize", ROOT / "deploy/kubernetes")
        with start(pod_of("kustomized", "app.kubernetes.io/name=app")) as sidecar:
            self.assertRegex(sidecar.spec["image"], "^registry.example.com/snowshed:")
            sidecar.await_probes()
            self.assertIn("name=cache:*", ask("INFO", "snowshed"))
            self.assertEqual(ask("SET", "cache:kustomized", "row"), "OK\n")

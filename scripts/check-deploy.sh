#!/usr/bin/env bash
# Checks the files in deploy/ as far as is possible with no container engine. The Helm chart is installed
# on a real API server. The arguments pick among those tests by name, and then nothing else is checked.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

need_cargo
need_redis
need systemd-analyze systemd
compose=$(command -v docker-compose || from_conda docker-compose docker-compose)
need python3
need openssl
need redis-cli redis-tools redis
need bwrap bubblewrap

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/bin"
PATH=$scratch/bin:$PATH
for tool in kubectl:kubernetes-client=1.34 kube-apiserver:kubernetes-server=1.34 etcd:etcd helm:kubernetes-helm=4; do
    program=$(from_conda "${tool%:*}" "${tool#*:}")
    ln -s "$program" "$scratch/bin"
done
ln -s "$tools/conda/kube-apiserver/bin/kube-controller-manager" "$scratch/bin"

if ! have promtool && have apt-get; then
    # Installing Debian's package would start a Prometheus service. Only this program is wanted.
    (cd "$scratch" && apt-get download -qq prometheus && dpkg-deb --extract prometheus_*.deb . &&
        install -D usr/bin/promtool "$tools/bin/promtool") || true
fi
need promtool prometheus

cargo build --locked --quiet
binary=$(realpath "${CARGO_TARGET_DIR:-target}/debug/snowshed")

# The tests get a network of their own that has only loopback, so the admitted container can use its real
# ports, and every process ends with them.
test_on_api_server() {
    SNOWSHED=$binary KUBECONFIG=$scratch/kubeconfig KUBECACHEDIR=$scratch/cache PYTHONDONTWRITEBYTECODE=1 \
        HELM_CACHE_HOME=$scratch/helm HELM_CONFIG_HOME=$scratch/helm \
        bwrap --dev-bind / / --unshare-net --unshare-pid --proc /proc --die-with-parent \
        python3 -m unittest discover --verbose --start-directory proto-tests/deploy "${@/#/-k}" && return
    tail -n 5 "$scratch"/*.log
    return 1
}

if (($#)); then
    test_on_api_server "$@"
    exit
fi

echo "== Settings in deploy/ and the docs"
cargo test --locked --quiet --test scenarios examples::

echo "== Prometheus and Grafana"
promtool check rules --lint-fatal deploy/prometheus/alerts.yml
promtool test rules deploy/prometheus/alerts.test.yml
cargo test --locked --quiet --test scenarios monitoring::manual -- --include-ignored

echo "== systemd"
# systemd-analyze wants the program to exist, and only warns about a line that it does not understand.
sed -E "s|^(Exec[A-Za-z]+=)snowshed|\1\"$binary\"|; s|^#([A-Za-z]+=)|\1|" deploy/systemd/snowshed.service >"$scratch/snowshed.service"
complaints=$(systemd-analyze verify "$scratch/snowshed.service" 2>&1) || die "$complaints"
[[ $complaints != *snowshed.service* ]] || die "$complaints"
systemd-analyze security --offline=true --threshold=15 "$scratch/snowshed.service" | tail -n 1

echo "== Compose"
REDIS_PASSWORD=example "$compose" --file deploy/compose.yaml config --quiet

echo "== Kubernetes"
scripts/component.sh | diff deploy/kubernetes/sidecar/patch.yaml - ||
    die "The Kustomize component differs from the chart. Run 'make component'."
helm lint --quiet --strict deploy/helm/snowshed --kube-version 1.29.0 \
    --set image.repository=snowshed,upstream=redis://redis,injection.enabled=false

# The manifest's own instructions, on files as an editor saves them.
printf 'secret\r\n' | tee "$scratch/redis-password" >"$scratch/admin-token"
recipe="$(sed -n 's/^#   //p' deploy/kubernetes/deployment.yaml) --dry-run=client --output yaml"
secret=$(cd "$scratch" && bash -c "$recipe")
grep -qx "  redis-password: $(printf secret | base64)" <<<"$secret" || die "The Secret's password is not bare."

test_on_api_server

echo "All valid."

#!/usr/bin/env bash
# Validates the files in deploy/ as far as is possible with no Docker engine and no cluster.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

need_cargo
need_redis
need systemd-analyze systemd
compose=$(command -v docker-compose || from_conda docker-compose docker-compose)
kubectl=$(command -v kubectl || from_conda kubectl kubernetes-client)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if ! have promtool && have apt-get; then
    # Installing Debian's package would start a Prometheus service. Only this program is wanted.
    (cd "$scratch" && apt-get download -qq prometheus && dpkg-deb --extract prometheus_*.deb . &&
        install -D usr/bin/promtool "$tools/bin/promtool") || true
fi
need promtool prometheus

echo "== Settings in deploy/ and the docs"
cargo test --locked --quiet --test scenarios examples::

echo "== Prometheus and Grafana"
promtool check rules --lint-fatal deploy/prometheus/alerts.yml
promtool test rules deploy/prometheus/alerts.test.yml
cargo test --locked --quiet --test scenarios monitoring::manual -- --include-ignored

echo "== systemd"
# systemd-analyze wants the program to exist, and only warns about a line that it does not understand.
binary=$(realpath "${CARGO_TARGET_DIR:-target}/debug/snowshed")
sed "s|/usr/local/bin/snowshed|\"$binary\"|" deploy/systemd/snowshed.service >"$scratch/snowshed.service"
complaints=$(systemd-analyze verify "$scratch/snowshed.service" 2>&1) || die "$complaints"
[[ $complaints != *snowshed.service* ]] || die "$complaints"
systemd-analyze security --offline=true --threshold=15 "$scratch/snowshed.service" | tail -n 1

echo "== Compose"
REDIS_PASSWORD=example "$compose" --file deploy/compose.yaml config --quiet

echo "== Kubernetes"
"$kubectl" kustomize deploy/kubernetes >"$scratch/rendered.yaml"
# Kustomize adds a hash to the ConfigMap's name, and to each reference that spells the name right.
(($(grep -c 'name: snowshed-config-' "$scratch/rendered.yaml") == 2)) ||
    die "The Deployment does not mount the generated ConfigMap."

# The manifest's own instructions, on files as an editor saves them.
printf 'secret\r\n' | tee "$scratch/redis-password" >"$scratch/admin-token"
recipe="$(sed -n 's/^#   //p' deploy/kubernetes/deployment.yaml) --dry-run=client --output yaml"
secret=$(cd "$scratch" && PATH=$(dirname "$kubectl"):$PATH bash -c "$recipe")
grep -qx "  redis-password: $(printf secret | base64)" <<<"$secret" || die "The Secret's password is not bare."

echo "All valid."

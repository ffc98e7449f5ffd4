#!/usr/bin/env bash
# Runs the black-box tests on Redis 8 and on Valkey, and the wire tests on Redis 6.2.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

need_cargo
redis=$(from_conda redis-server 'redis-server>=8,<9')
valkey=$(from_conda valkey-server 'valkey-server>=8')
oldest=$(from_conda redis-server 'redis-server=6.2' redis-6.2)

status=0
"$oldest" --version
REDIS_SERVER=$oldest cargo test --locked --test wire -- --test-threads "${RUST_TEST_THREADS:-4}" "$@" || status=1
for server in "$redis" "$valkey"; do
    "$server" --version
    REDIS_SERVER=$server cargo test --locked --no-fail-fast --test wire --test scenarios -- --test-threads "${RUST_TEST_THREADS:-4}" "$@" || status=1
done
exit "$status"

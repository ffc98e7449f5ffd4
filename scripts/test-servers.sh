#!/usr/bin/env bash
# Runs the black-box tests on Redis 8 and on Valkey.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

need_cargo
redis=$(from_conda redis-server 'redis-server>=8,<9')
valkey=$(from_conda valkey-server 'valkey-server>=8')

status=0
for server in "$redis" "$valkey"; do
    "$server" --version
    REDIS_SERVER=$server cargo test --locked --no-fail-fast --test wire --test scenarios -- --test-threads "${RUST_TEST_THREADS:-4}" "$@" || status=1
done
exit "$status"

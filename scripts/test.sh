#!/usr/bin/env bash
# Runs every test, or those whose name contains the argument.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

need_cargo
need_redis
need openssl
# The tests mostly wait, so it pays to run more of them than a small machine has cores.
cargo test --locked --no-fail-fast -- --test-threads "${RUST_TEST_THREADS:-4}" "$@"

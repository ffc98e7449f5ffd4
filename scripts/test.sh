#!/usr/bin/env bash
# Runs every test, or those whose name contains the argument.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

need_cargo
need_redis
cargo test --locked --no-fail-fast -- "$@"

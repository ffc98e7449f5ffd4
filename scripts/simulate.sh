#!/usr/bin/env bash
# Runs random sites in the simulator, each beside plain Redis.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

need_cargo
cargo test --locked --config profile.test.package.snowshed.opt-level=1 --test simulator -- --ignored --nocapture

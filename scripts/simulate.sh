#!/usr/bin/env bash
# Prints the simulator's reports. ONLY=sites, ONLY=ablations or ONLY=flushes prints one of them.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

need_cargo
# Named seeds are a question about those sites alone.
only=${ONLY:-${SEED:+sites}}
cargo test --locked --config profile.test.package.snowshed.opt-level=1 --test simulator -- \
  --ignored --nocapture --test-threads 1 "report::$only"

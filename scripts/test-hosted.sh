#!/usr/bin/env bash
# Runs the wire tests behind a stand-in for each hosted service, or for those in $PROFILE.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

need_cargo
need_redis

status=0
for profile in ${PROFILE:-enterprise azure serverless upstash dragonfly}; do
    echo "As $profile:"
    PROFILE=$profile cargo test --locked --test wire -- --test-threads "${RUST_TEST_THREADS:-4}" "$@" || status=1
done
exit "$status"

#!/usr/bin/env bash
# Usage: dashboard.sh lint | test [NAME] | screenshot [SECONDS]
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

root=$PWD
work=$root/target/dashboard

# Copies the page and its tests under target/, and installs their npm packages beside them.
install() {
    need npm npm node
    rm -rf "$work/page" "$work"/*.js
    mkdir -p "$work"
    cp -R proto-tests/dashboard/. src/admin/web/page "$work"
    if ! cmp -s "$work/package-lock.json" "$work/package-lock.json.installed"; then
        npm ci --prefix "$work" --loglevel error --ignore-scripts --no-audit --no-fund
        cp "$work/package-lock.json" "$work/package-lock.json.installed"
    fi
}

set_the_stage() {
    need_cargo
    need_redis
    [[ -n ${CHROMIUM:-} ]] || need chromium
    cargo build --locked --quiet
    CHROMIUM=$(command -v "${CHROMIUM:-chromium}")
    REDIS_SERVER=$(command -v "$REDIS_SERVER")
    SNOWSHED=$(realpath "${CARGO_TARGET_DIR:-target}/debug/snowshed")
    export CHROMIUM SNOWSHED
}

install
case ${1:-} in
lint)
    cd "$work"
    node_modules/.bin/biome ci --error-on-warnings
    node_modules/.bin/tsc
    ;;
test)
    set_the_stage
    node --test --test-concurrency 1 --test-reporter spec --test-name-pattern "${2:-.}" "$work"/*.test.js
    ;;
screenshot)
    set_the_stage
    node "$work/screenshot.js" "$work" "${@:2}"
    cp "$work/dashboard.png" "$root/docs/dashboard.png"
    echo "Wrote docs/dashboard.png. The dark and phone pictures are in $work."
    ;;
*) die "Usage: $0 lint | test [NAME] | screenshot [SECONDS]" ;;
esac

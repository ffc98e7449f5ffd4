#!/usr/bin/env bash
# Fuzzes each named target, or all of them, for FUZZ_SECONDS.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

need_cargo
need c++ g++ gcc
have cargo-fuzz || cargo install --locked --debug --root "$tools" cargo-fuzz

(($#)) || set -- request reply envelope
for target; do
    corpus=target/fuzz/corpus/$target
    mkdir -p "$corpus"
    # The code has no `unsafe` for a sanitizer to check, and without one a stable toolchain will do.
    cargo fuzz run --fuzz-dir proto-tests/fuzz/.crate --target-dir target/fuzz --sanitizer none \
        "$target" "$corpus" -- \
        -dict=proto-tests/fuzz/tokens.dict -artifact_prefix="target/fuzz/$target-" \
        -max_total_time="${FUZZ_SECONDS:-60}" -timeout=10 -verbosity=0 -print_final_stats=1
done

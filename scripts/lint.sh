#!/usr/bin/env bash
# Checks formatting and runs the linters.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

need_cargo
need shellcheck
cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
cargo clippy --version >/dev/null 2>&1 || rustup component add clippy

cargo fmt --check
cargo clippy --locked --all-targets -- -D warnings
cargo clippy --locked --test clients -- -D warnings
fuzz=(--manifest-path proto-tests/fuzz/.crate/Cargo.toml)
cargo fmt "${fuzz[@]}" --check
cargo clippy "${fuzz[@]}" --locked --target-dir target/fuzz --no-default-features -- -D warnings
git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck --external-sources
scripts/dashboard.sh lint
scripts/lint-clients.sh

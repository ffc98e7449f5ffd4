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
actionlint=$(command -v actionlint || from_conda actionlint actionlint)
"$actionlint"
scripts/dashboard.sh lint
scripts/lint-clients.sh

# These borrow the Python linters that lint-clients.sh has installed.
linters=$PWD/target/clients/python/.venv/bin
cd proto-tests/deploy
"$linters/ruff" format --quiet --no-cache --check
"$linters/ruff" check --quiet --no-cache
"$linters/mypy" --no-error-summary --cache-dir /dev/null .

#!/usr/bin/env bash
# Lints and type-checks the applications of proto-tests/clients.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh
source scripts/clients-lib.sh

install_clients
need phpcs php-codesniffer php-code-sniffer
need rubocop

cd "$clients/python"
.venv/bin/ruff format --quiet --check ./*.py
.venv/bin/ruff check --quiet ./*.py
.venv/bin/mypy --no-error-summary ./*.py
cd "$clients/node"
node_modules/.bin/biome ci
node_modules/.bin/tsc
cd "$clients/php"
phpcs
cd "$clients/ruby"
rubocop --format quiet --cache false

#!/usr/bin/env bash
# Runs the drill, or the scenarios named as arguments.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

# Prints the folder of PostgreSQL's programs, which Debian and Homebrew keep off the PATH.
find_postgres() {
    local initdb
    for initdb in /usr/lib/postgresql/*/bin/initdb {/opt/homebrew,/usr/local}/opt/postgresql*/bin/initdb \
        "$(command -v initdb)"; do
        if [[ -x $initdb ]]; then
            dirname "$initdb"
            return
        fi
    done
    return 1
}

need_postgres() {
    if [[ -z ${POSTGRES_BIN:-} ]] && ! find_postgres >/dev/null; then
        if have apt-get; then
            apt_install postgresql || true
        elif have brew; then
            brew install postgresql@17 >&2 || true
        fi
    fi
    POSTGRES_BIN=${POSTGRES_BIN:-$(find_postgres)} ||
        die "PostgreSQL is missing. Install it, or set POSTGRES_BIN to the folder that holds initdb."
    export POSTGRES_BIN
}

need_cargo
need_redis
if (($# == 0)) || [[ $* =~ collapse|flush|expire|outage|failover|scanner ]]; then need_postgres; fi
measure drill "$@"

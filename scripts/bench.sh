#!/usr/bin/env bash
# Runs the cost benchmark, or the sections named as arguments.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

[[ $(uname) == Linux ]] || die "The benchmark needs Linux: it reads CPU time from /proc and pins with taskset."
PATH=$PATH:/usr/sbin

need_cargo
need_redis
need redis-benchmark redis-tools
need taskset util-linux
need nutcracker
need haproxy
measure cost "$@"

#!/usr/bin/env bash
# Starts a throwaway Redis on loopback with snowshed in front of it, until Ctrl-C.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

need_cargo
need_redis
cargo build --locked

port=${PORT:-6380}
scratch=$(mktemp -d)
redis_pid='' snowshed_pid=''

stop() {
    trap '' INT TERM
    for pid in $snowshed_pid $redis_pid; do
        kill "$pid" 2>/dev/null || true
        wait "$pid" || true
    done
    rm -rf "$scratch"
}
trap stop EXIT
trap 'exit 0' INT TERM

# Succeeds once Redis is ready. Redis exits if the port is taken.
start_redis() {
    : >"$scratch/redis.log"
    "$REDIS_SERVER" --bind 127.0.0.1 --port "$1" --dir "$scratch" --save '' >>"$scratch/redis.log" 2>&1 &
    redis_pid=$!
    while kill -0 "$redis_pid" 2>/dev/null; do
        grep -q 'Ready to accept' "$scratch/redis.log" && return
        sleep 0.05
    done
    redis_pid=''
    return 1
}

for redis_port in {6390..6409}; do
    start_redis "$redis_port" && break
done
[[ -n $redis_pid ]] || die "Redis did not start: $(tail -n 3 "$scratch/redis.log")"

"${CARGO_TARGET_DIR:-target}/debug/snowshed" --listen "127.0.0.1:$port" \
    --upstream "redis://127.0.0.1:$redis_port" --protect 'cache:*' --stale 60s &
snowshed_pid=$!

sleep 0.5
kill -0 "$snowshed_pid" 2>/dev/null ||
    die "snowshed did not start. If port $port is taken, try 'make run PORT=$((port + 1))'."

cli=$(command -v redis-cli || command -v valkey-cli || echo redis-cli)
cli="${cli##*/} -p $port"
cat <<TEXT

snowshed is on port $port, in front of a throwaway Redis on port $redis_port. In another terminal:

  $cli SET cache:user:1 ada EX 5
  $cli -r 8 -i 1 GET cache:user:1   # at expiry one read gets nil, and the next get the old value
  $cli INFO snowshed

Ctrl-C stops both.
TEXT
wait "$snowshed_pid"

#!/usr/bin/env bash
# Usage: stampede.sh KEY REDIS_CLI_OPTION...
# Twenty callers read a cold key at once, and each one that misses runs a slow query and stores its row.
# Prints how many queries ran, and fails if any caller got something other than the row.
set -euo pipefail
key=$1
cli=(redis-cli "${@:2}")

caller() {
    local value
    value=$("${cli[@]}" GET "$key")
    if [[ -z $value ]]; then
        echo query
        sleep 0.4
        [[ $("${cli[@]}" SET "$key" row EX 600) == OK ]] || echo wrong
    elif [[ $value != row ]]; then
        echo "wrong: $value"
    fi
}

outcomes=$(
    for _ in {1..20}; do caller & done
    wait
)
if grep wrong <<<"$outcomes" >&2; then exit 1; fi
grep -c query <<<"$outcomes"

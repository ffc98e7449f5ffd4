#!/usr/bin/env bash
# Builds snowshed in each way that it is shipped, and tries each binary on a real Redis.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

need_cargo
need_redis
need git
need redis-cli redis-tools redis

# Debug builds in one folder, so that the dependencies are compiled once.
export CARGO_TARGET_DIR=$PWD/target/package-check
scratch=$(mktemp -d)
redis_pid='' snowshed_pid=''
trap 'kill $snowshed_pid $redis_pid 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT

await_socket() {
    for _ in {1..200}; do
        [[ $(redis-cli -s "$1" PING 2>/dev/null) == PONG ]] && return
        sleep 0.05
    done
    die "Nothing answers on $1."
}

# install_and_try NAME CARGO_INSTALL_ARGUMENT...
install_and_try() {
    local name=$1 socket=$scratch/$1.sock
    # Otherwise a build from one source could pass for a build from the next.
    cargo clean --quiet --package snowshed
    cargo install --quiet --locked --debug --root "$scratch/$name" "${@:2}"

    (cd "$scratch" && exec env -i "$name/bin/snowshed" --listen "unix://$socket" \
        --upstream "unix://$scratch/redis.sock" --protect 'cache:*' --stale 60s --drain 0s) &
    snowshed_pid=$!
    await_socket "$socket"
    redis-cli -s "$socket" SET "cache:$name" row EX 60 >/dev/null
    [[ $(redis-cli -s "$socket" GET "cache:$name") == row ]] || die "$name: the value did not come back."
    (($(redis-cli -s "$scratch/redis.sock" TTL "cache:$name") > 60)) || die "$name: the key is not protected."
    kill "$snowshed_pid"
    wait "$snowshed_pid"
    snowshed_pid=''
    echo "== $name: works"
}

"$REDIS_SERVER" --port 0 --unixsocket "$scratch/redis.sock" --dir "$scratch" --save '' >/dev/null &
redis_pid=$!
await_socket "$scratch/redis.sock"

rm -rf "$CARGO_TARGET_DIR/package"
cargo package --quiet --locked --no-verify --allow-dirty
mkdir "$scratch/unpacked"
tar -xzf "$CARGO_TARGET_DIR"/package/snowshed-*.crate -C "$scratch/unpacked" --strip-components 1
install_and_try package --path "$scratch/unpacked"

git clone --quiet --bare . "$scratch/snowshed.git"
install_and_try git --git "file://$scratch/snowshed.git" --rev "$(git rev-parse HEAD)"

mkdir "$scratch/context"
sed -n 's/^!//p' .dockerignore | xargs -I {} cp -R {} "$scratch/context"
install_and_try docker-context --path "$scratch/context"

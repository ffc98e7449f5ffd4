#!/usr/bin/env bash
# Builds snowshed in each way that it is shipped, and sends a stampede through each binary to a real Redis.
# It runs every step of a release except `publish`. BUILD_PROFILE=dev spares it the release build.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

need_cargo
need_redis
need git
need jq
need redis-cli redis-tools redis
helm=$(from_conda helm kubernetes-helm=4)

# All builds share one folder, so that the dependencies are compiled once.
export CARGO_TARGET_DIR=$PWD/target/package-check
scratch=$(mktemp -d)
redis_pid='' snowshed_pid=''
trap 'kill $snowshed_pid $redis_pid 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
commit=$(git rev-parse HEAD | cut -c 1-12)

await_socket() {
    for _ in {1..400}; do
        [[ $(redis-cli -s "$1" PING 2>/dev/null) == PONG ]] && return
        sleep 0.05
    done
    die "Nothing answers on $1."
}

# try NAME COMMIT BINARY [FLAG...]
try() {
    local name=$1 socket=$scratch/$1.sock said queries
    said=$("$3" --version)
    [[ ${said/-dirty/} == "snowshed $version ($2)" ]] || die "$name: --version says '$said', but the commit is $2."
    (cd "$scratch" && exec env -i "${@:3}" --listen "unix://$socket" --upstream "unix://$scratch/redis.sock" \
        --protect 'cache:*' --wait 60s --drain 0s 2>"$name.log") &
    snowshed_pid=$!
    await_socket "$socket"
    [[ $(redis-cli -s "$socket" INFO snowshed) == *"snowshed_commit:$2"* ]] || die "$name: INFO lacks the commit."
    queries=$(proto-tests/deploy/stampede.sh "cache:$name" -s "$socket")
    ((queries == 1)) || die "$name: a stampede made $queries queries."
    kill "$snowshed_pid"
    wait "$snowshed_pid"
    snowshed_pid=''
    echo "== $name: works"
}

# install_and_try NAME COMMIT CARGO_INSTALL_ARGUMENT...
install_and_try() {
    # Otherwise a build from one source could pass for a build from the next.
    cargo clean --quiet --package snowshed
    cargo install --quiet --locked --debug --root "$scratch/$1" "${@:3}"
    try "$1" "$2" "$scratch/$1/bin/snowshed"
}

"$REDIS_SERVER" --port 0 --unixsocket "$scratch/redis.sock" --dir "$scratch" --save '' >/dev/null &
redis_pid=$!
await_socket "$scratch/redis.sock"
queries=$(proto-tests/deploy/stampede.sh cache:direct -s "$scratch/redis.sock")
((queries > 1)) || die "The stampede makes one query even without snowshed, so it would prove nothing."

rm -rf "$CARGO_TARGET_DIR/package"
cargo package --quiet --locked --no-verify --allow-dirty
mkdir "$scratch/unpacked"
tar -xzf "$CARGO_TARGET_DIR"/package/snowshed-*.crate -C "$scratch/unpacked" --strip-components 1
install_and_try crate "$commit" --path "$scratch/unpacked"

git clone --quiet --bare . "$scratch/snowshed.git"
install_and_try git "$commit" --git "file://$scratch/snowshed.git" --rev "$(git rev-parse HEAD)"

# Like a tarball of the source, this has no record of its commit.
mkdir "$scratch/context"
sed -n 's/^!//p' .dockerignore | xargs -I {} cp -R {} "$scratch/context"
install_and_try docker-context unknown --path "$scratch/context"

export DIST=$scratch/dist
image=registry.example.com/team/snowshed
scripts/release.sh check-tag "v$version"
if scripts/release.sh check-tag v0.0.0 2>/dev/null; then die "A tag of another version was accepted."; fi
cargo clean --quiet --package snowshed
scripts/release.sh binary
scripts/release.sh assemble "$image"
(cd "$DIST" && sha256sum --check SHA256SUMS)

# The Dockerfile copies the archive's binary from this place.
scripts/release.sh unpack "$scratch/stage"
copied=$(sed -n 's/^COPY --from=build \([^ ]*\).*/\1/p' deploy/Dockerfile)
try archive "$commit" "$scratch/stage${copied/\$TARGETARCH/$(dpkg --print-architecture)}"

dpkg-deb --raw-extract "$DIST"/*.deb "$scratch/root"
unit=$(find "$scratch/root" -path '*/systemd/system/snowshed.service')
program=$(sed -n 's/^ExecStart=//p' "$unit")
config=$(sed -n 's/^Environment=SNOWSHED_CONFIG=//p' "$unit")
grep -qx "$config" "$scratch/root/DEBIAN/conffiles" || die "An upgrade would overwrite $config."
grep -q '^Depends:.*libc6' "$scratch/root/DEBIAN/control" || die "The package does not say which libc it needs."
grep -q 'try-restart' "$scratch/root/DEBIAN/postinst" || die "An upgrade would not restart the service."
try debian "$commit" "$scratch/root/usr/bin/$program" --config "$scratch/root$config"

jq --exit-status '[.packages[].name] | index("tokio") and (index("proptest") | not)' "$DIST"/*.spdx.json >/dev/null ||
    die "The bill of materials must list the crates in the binary, and not those of the tests."
echo "== bill of materials: $(jq '.packages | length' "$DIST"/*.spdx.json) packages"

rendered=$("$helm" template snowshed "$DIST/snowshed-$version.tgz" --kube-version 1.36.0 \
    --api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy \
    --set upstream=redis://redis,alerts.enabled=true,dashboard.enabled=true)
for text in "$image:$version" SnowshedDown snowshed_hits_total; do
    [[ $rendered == *"$text"* ]] || die "The packaged chart lacks $text."
done
echo "== chart: works"

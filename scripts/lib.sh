# shellcheck shell=bash
# Finds or installs the programs that the make targets need. Source it from the repository's root.

tools=$PWD/target/tools
PATH=$PATH:$tools/bin

die() {
    echo "$*" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

# apt_install PACKAGE...
apt_install() {
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    if ((EUID != 0)); then as_root=(sudo "${as_root[@]}"); fi
    echo "Installing $* with apt" >&2
    "${as_root[@]}" apt-get update -qq >&2 &&
        "${as_root[@]}" apt-get install -qq -y --no-install-recommends "$@" >&2
}

# need PROGRAM [APT_PACKAGE [BREW_FORMULA]]: both names default to the one before.
need() {
    local program=$1 package=${2:-$1}
    local formula=${3:-$package}
    have "$program" && return
    if have apt-get; then
        apt_install "$package" || true
    elif have brew; then
        brew install "$formula" >&2 || true
    fi
    have "$program" ||
        die "$program is missing. Install it with 'apt-get install $package' or 'brew install $formula'."
}

need_cargo() {
    have cargo || die "cargo is missing. Install Rust 1.95 or later with rustup."
}

# Exports REDIS_SERVER, unless the caller has chosen one.
need_redis() {
    if [[ -z ${REDIS_SERVER:-} ]] && ! have redis-server && ! have valkey-server; then
        # Debian's redis-server package adds a service on port 6379 and a link to this program,
        # which is the server when called by that name. Only the link is wanted.
        if have apt-get && { have redis-check-rdb || apt_install redis-tools; }; then
            mkdir -p "$tools/bin"
            ln -sf "$(command -v redis-check-rdb)" "$tools/bin/redis-server"
        fi
        need redis-server redis-server redis
    fi
    REDIS_SERVER=${REDIS_SERVER:-$(command -v redis-server || command -v valkey-server)}
    have "$REDIS_SERVER" || die "REDIS_SERVER names $REDIS_SERVER, which is not a program."
    export REDIS_SERVER
}

# from_conda PROGRAM SPEC [FOLDER]: prints the path of PROGRAM, installed from conda-forge under target/tools.
from_conda() {
    local prefix=$tools/conda/${3:-$1}
    if [[ ! -x $prefix/bin/$1 ]]; then
        have micromamba || die "micromamba is missing. Install it to get $2 from conda-forge."
        micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "$2" >&2 ||
            die "micromamba could not install $2."
    fi
    echo "$prefix/bin/$1"
}

# measure TOOL ARGUMENT...: runs a tool from benches/ on a release build, or on $SNOWSHED if set.
# The tool itself is a debug build: it spends its time in the kernel, and shares the tests' artefacts.
measure() {
    if [[ -z ${SNOWSHED:-} ]]; then
        cargo build --locked --release
        SNOWSHED=${CARGO_TARGET_DIR:-target}/release/snowshed
    fi
    SNOWSHED=$SNOWSHED cargo bench --locked --profile dev --bench "$1" -- "${@:2}"
}

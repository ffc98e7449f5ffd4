# shellcheck shell=bash
# Sets up the applications of proto-tests/clients. Source it after lib.sh.

clients=$PWD/target/clients

# is_current LOCKFILE: whether its packages have been installed.
is_current() {
    cmp -s "$1" "$1.installed"
}

# Copies the applications under target/, and installs their Python and npm packages beside them.
install_clients() {
    need python3
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
    need npm npm node
    mkdir -p "$clients"
    cp -R proto-tests/clients/{node,php,python,ruby} "$clients"

    local lockfile=$clients/python/requirements.txt
    if ! is_current "$lockfile"; then
        python3 -m venv --clear "$clients/python/.venv"
        "$clients/python/.venv/bin/pip" install --quiet --disable-pip-version-check --no-compile -r "$lockfile"
        cp "$lockfile" "$lockfile.installed"
    fi
    lockfile=$clients/node/package-lock.json
    if ! is_current "$lockfile"; then
        npm ci --prefix "$clients/node" --loglevel error --ignore-scripts --no-audit --no-fund
        cp "$lockfile" "$lockfile.installed"
    fi
}

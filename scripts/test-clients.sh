#!/usr/bin/env bash
# Runs real cache libraries on plain Redis and behind snowshed, or those whose name contains the argument.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh
source scripts/clients-lib.sh

debian_packages=(
    php-cli php-redis php-laravel-framework
    php-symfony-cache php-symfony-http-foundation php-symfony-lock php-symfony-rate-limiter
    mariadb-server-core php-mysql
    ruby ruby-actionpack ruby-connection-pool ruby-redis
)

# Installing Debian's package would bring a web server. Only its files are wanted.
install_wordpress() {
    [[ -d $clients/wordpress ]] && return
    (cd "$clients" && apt-get download -qq wordpress && dpkg-deb --extract wordpress_*.deb unpacked &&
        mv unpacked/usr/share/wordpress . && rm -r unpacked wordpress_*.deb)
}

PATH=$PATH:/usr/sbin
need_cargo
need_redis
install_clients
if have apt-get; then
    dpkg --status "${debian_packages[@]}" >/dev/null 2>&1 || apt_install "${debian_packages[@]}"
    install_wordpress
else
    echo "Laravel, Symfony, WordPress and Rails come from Debian's packages, so their tests will fail here." >&2
fi

# One at a time: a fill that other tests starve of the processor looks like a dead filler.
cargo test --locked --test clients -- --test-threads 1 --nocapture "$@"

#!/usr/bin/env bash
# The steps of a release, which .github/workflows/release.yml calls. They work in $DIST, by default target/dist.
#
#   check-tag TAG     fails unless the tag, the crate and the chart have one version
#   binary            builds this machine's archive and Debian package
#   assemble IMAGE    adds the chart, a bill of materials for each archive, and the checksums
#   unpack FOLDER     lays out the archives' binaries as the Dockerfile's build stage would
#   publish IMAGE     pushes the image and the chart, and creates the GitHub release
#
# BUILD_PROFILE=dev packages a debug build, which is much quicker when working on these steps.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

dist=${DIST:-$PWD/target/dist}
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$dist"

# need_crate NAME VERSION: a Cargo subcommand. It runs for a moment only, so a debug build will do.
need_crate() {
    have "$1" || cargo install --quiet --locked --debug --no-default-features --root "$tools" "$1@$2"
}

check_tag() {
    [[ $1 == "v$version" ]] || die "The tag is $1, but Cargo.toml has version $version."
    (($(grep -cxF -e "version: $version" -e "appVersion: $version" deploy/helm/snowshed/Chart.yaml) == 2)) ||
        die "The chart's version and appVersion must both be $version."
}

binary() {
    need_cargo
    need dpkg-shlibdeps dpkg-dev
    need_crate cargo-auditable 0.7.7
    need_crate cargo-deb 3.8.0
    local profile=${BUILD_PROFILE:-release} name
    name=snowshed-$version-linux-$(dpkg --print-architecture)
    # cargo-auditable records in the binary which crates it contains, for the bill of materials.
    cargo auditable build --locked --profile "$profile"
    # A debug build of cargo-deb would take minutes to compress the package itself.
    cargo deb --quiet --no-build --profile "$profile" --compress-system --compress-type gz \
        --output "$dist/$name.deb" >/dev/null

    # The archive has the package's own stripped binary.
    dpkg-deb --extract "$dist/$name.deb" "$scratch/package"
    mkdir "$scratch/$name"
    cp "$scratch/package/usr/bin/snowshed" LICENSE README.md CHANGELOG.md deploy/snowshed.toml \
        deploy/systemd/snowshed.service "$scratch/$name"
    tar --create --gzip --owner 0 --group 0 --file "$dist/$name.tar.gz" --directory "$scratch" "$name"
}

unpack() {
    local archive architecture
    for archive in "$dist"/snowshed-*-linux-*.tar.gz; do
        architecture=$(basename "${archive##*-}" .tar.gz)
        mkdir -p "$1/out/$architecture/bin"
        tar --extract --file "$archive" --directory "$1/out/$architecture/bin" --strip-components 1 \
            --wildcards '*/snowshed'
    done
}

assemble() {
    local helm syft folder
    helm=$(from_conda helm kubernetes-helm=4)
    syft=$(from_conda syft syft=1)

    # The chart in the repository names no image, since only a release knows where its image is.
    cp -RL deploy/helm/snowshed "$scratch/chart"
    sed -i "s|^  repository: \"\"|  repository: $1|" "$scratch/chart/values.yaml"
    "$helm" package "$scratch/chart" --destination "$dist" >/dev/null

    unpack "$scratch"
    for folder in "$scratch"/out/*; do
        SYFT_CHECK_FOR_APP_UPDATE=false "$syft" scan --quiet "file:$folder/bin/snowshed" \
            --override-default-catalogers cargo-auditable-binary-cataloger \
            --source-name snowshed --source-version "$version" \
            --output "spdx-json=$dist/snowshed-$version-linux-${folder##*/}.spdx.json"
    done
    (cd "$dist" && sha256sum snowshed-* >SHA256SUMS)
}

# The caller has logged docker in to the image's registry, which Helm uses too, and gh in to GitHub.
publish() {
    unpack "$scratch"
    docker buildx build --file deploy/Dockerfile --build-context "build=$scratch" \
        --platform linux/amd64,linux/arm64 --sbom true --tag "$1:$version" --push .
    "$(from_conda helm kubernetes-helm=4)" push "$dist/snowshed-$version.tgz" "oci://${1%/*}/charts"
    gh release create "v$version" --verify-tag --notes "CHANGELOG.md has the changes and the upgrade steps." "$dist"/*
}

case ${1:-}:$# in
binary:1) binary ;;
check-tag:2 | assemble:2 | unpack:2 | publish:2) "${1/-/_}" "$2" ;;
*) die "Usage: $0 check-tag TAG | binary | assemble IMAGE | unpack FOLDER | publish IMAGE" ;;
esac

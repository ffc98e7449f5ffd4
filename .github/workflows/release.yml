name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  binary:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    # The binary needs the glibc that it was built with or a later one, and the image's is Debian 12's.
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: scripts/release.sh check-tag "$GITHUB_REF_NAME"
      # Inside a container the checkout belongs to another user, so git would refuse to name the commit.
      - run: SNOWSHED_BUILD_COMMIT=$(echo "$GITHUB_SHA" | cut -c 1-12) scripts/release.sh binary
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: target/dist
          if-no-files-found: error

  publish:
    needs: [ci, binary]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          pattern: ubuntu-*
          path: target/dist
          merge-multiple: true
      - uses: mamba-org/setup-micromamba@v2
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: scripts/release.sh assemble "ghcr.io/${GITHUB_REPOSITORY,,}"
      - run: scripts/release.sh publish "ghcr.io/${GITHUB_REPOSITORY,,}"
        env:
          GH_TOKEN: ${{ github.token }}

name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make check-deploy, make check-package]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95 --profile default && rustup default 1.95
      - name: Allow the user namespaces that check-deploy runs its servers in
        if: matrix.command == 'make check-deploy'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: ${{ matrix.command }}

#!/usr/bin/env bash
# Prints the Kustomize component's patch, which is made from the Helm chart's definition of the sidecar.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/lib.sh

helm=$(from_conda helm kubernetes-helm=4)
# Helm logs every symbolic link that it follows.
"$helm" template snowshed deploy/helm/component --show-only templates/patch.yaml 2> >(grep -v 'symbolic link' >&2) |
    sed -e '/^---$/d' -e '/^# Source:/d' -e '/^$/d'

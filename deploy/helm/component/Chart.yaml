apiVersion: v2
name: component
description: Not for installing. `make component` renders it into deploy/kubernetes/sidecar/patch.yaml.
version: 0.0.0
dependencies:
  - name: snowshed
    version: "*"

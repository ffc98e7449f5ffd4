apiVersion: v2
name: snowshed
description: Adds snowshed, a Redis sidecar that shields the database from cache stampedes, to labelled pods
version: 0.3.0
appVersion: 0.3.0
# Native sidecars are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
keywords: [redis, cache, sidecar]

# Adds the sidecar to each workload that has the label below. It mounts the ConfigMap snowshed-config and
# the Secret snowshed, which the kustomization that uses this component provides.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: patch.yaml
    target:
      kind: Deployment|StatefulSet|DaemonSet|Job
      labelSelector: snowshed/inject=enabled

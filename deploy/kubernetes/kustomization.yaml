apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml

components:
  - sidecar

# The generated name follows the file's contents, so changing a setting rolls the pods.
configMapGenerator:
  - name: snowshed-config
    files:
      - snowshed.toml

# Point these at your registry.
images:
  - name: snowshed
    newName: registry.example.com/snowshed
    newTag: 0.3.0
  - name: app
    newName: registry.example.com/app
    newTag: 1.0.0

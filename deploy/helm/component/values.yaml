snowshed:
  image:
    repository: snowshed
  upstream: redis://left-out-of-the-patch
  secret:
    name: snowshed
    adminTokenKey: admin-token
  injection:
    enabled: false

# An application with snowshed as a native sidecar, for Kubernetes 1.29 or later. It needs a Secret.
# The application gets the password as it is stored, so the file's line end must go:
#   tr -d '\r\n' <redis-password |
#     kubectl create secret generic snowshed --from-file=redis-password=/dev/stdin --from-file=admin-token
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
  labels:
    # The component in sidecar/ adds snowshed to workloads with this label.
    snowshed/inject: enabled
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: app
  template:
    metadata:
      labels:
        app.kubernetes.io/name: app
    spec:
      containers:
        - name: app
          image: app
          # Whatever your application calls these. Only the address differs from using Redis directly.
          env:
            - name: REDIS_URL
              value: redis://127.0.0.1:6380
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef:
                  name: snowshed
                  key: redis-password

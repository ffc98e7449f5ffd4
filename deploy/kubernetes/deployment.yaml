# An application with snowshed as a native sidecar, for Kubernetes 1.29 or later. It needs a Secret.
# The application gets the password as it is stored, so the file's line end must go:
#   tr -d '\r\n' <redis-password |
#     kubectl create secret generic snowshed --from-file=redis-password=/dev/stdin --from-file=admin-token
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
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
      initContainers:
        - name: snowshed
          image: snowshed
          # This makes it a sidecar: it starts before the application and stops after it.
          restartPolicy: Always
          env:
            - name: SNOWSHED_CONFIG
              value: /etc/snowshed/snowshed.toml
            - name: SNOWSHED_UPSTREAM_PASSWORD_FILE
              value: /run/secrets/snowshed/redis-password
            - name: SNOWSHED_ADMIN_TOKEN_FILE
              value: /run/secrets/snowshed/admin-token
          ports:
            - name: snowshed-admin
              containerPort: 9380
          # Not /readyz, which would keep the application from starting while Redis is down.
          startupProbe:
            httpGet:
              path: /healthz
              port: 9380
            periodSeconds: 1
            failureThreshold: 30
          readinessProbe:
            httpGet:
              path: /readyz
              port: 9380
            periodSeconds: 2
          livenessProbe:
            httpGet:
              path: /healthz
              port: 9380
            timeoutSeconds: 3
          # See Sizing in docs/deployment.md. No CPU limit: throttling would stall every cache read.
          resources:
            requests:
              cpu: 100m
              memory: 16Mi
            limits:
              memory: 128Mi
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop:
                - ALL
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: snowshed-config
              mountPath: /etc/snowshed
              readOnly: true
            - name: snowshed-secrets
              mountPath: /run/secrets/snowshed
              readOnly: true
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
      volumes:
        - name: snowshed-config
          configMap:
            name: snowshed-config
        - name: snowshed-secrets
          secret:
            secretName: snowshed

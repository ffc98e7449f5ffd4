# `make component` writes this file from the Helm chart. Do not edit it.
# The kind and the name mean nothing here: the component's target chooses the workloads.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: snowshed
          image: "snowshed:0.3.0"
          imagePullPolicy: IfNotPresent
          restartPolicy: Always
          env:
            - name: SNOWSHED_CONFIG
              value: /etc/snowshed/snowshed.toml
            - name: SNOWSHED_ADMIN
              value: "0.0.0.0:9380"
            - name: SNOWSHED_ADMIN_TOKEN_FILE
              value: "/run/secrets/snowshed/admin-token"
            - name: SNOWSHED_LISTEN
              value: "127.0.0.1:6380"
            - name: SNOWSHED_LOG_FORMAT
              value: "json"
            - name: SNOWSHED_UPSTREAM_PASSWORD_FILE
              value: "/run/secrets/snowshed/redis-password"
          ports:
            - name: snowshed-admin
              containerPort: 9380
          startupProbe:
            httpGet: {path: /healthz, port: 9380}
            periodSeconds: 1
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /readyz, port: 9380}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: 9380}
            timeoutSeconds: 3
          resources:
            limits:
              memory: 128Mi
            requests:
              cpu: 100m
              memory: 16Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: snowshed-config
              mountPath: /etc/snowshed
              readOnly: true
            - name: snowshed-secrets
              mountPath: /run/secrets/snowshed
              readOnly: true
      volumes:
        - name: snowshed-config
          configMap:
            name: snowshed-config
        - name: snowshed-secrets
          secret:
            secretName: "snowshed"

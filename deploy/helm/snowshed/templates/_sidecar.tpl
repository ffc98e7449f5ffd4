{{/*
The one definition of the sidecar. The admission policy, the check of the rules and the Kustomize
component in deploy/kubernetes are all made from it, and a parent chart can include it.
*/}}
{{- define "snowshed.container" -}}
name: snowshed
image: {{ printf "%s:%s" (required "Set image.repository to where your snowshed image is." .Values.image.repository) (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- /* This makes it a native sidecar, which starts before the application and lets a Job complete. */}}
restartPolicy: Always
env:
  {{- /* The policy and the check choose other rules by replacing the first variable. */}}
  - name: SNOWSHED_CONFIG
    value: /etc/snowshed/snowshed.toml
  {{- $env := dict "SNOWSHED_UPSTREAM" .Values.upstream "SNOWSHED_LOG_FORMAT" "json" }}
  {{- $_ := set $env "SNOWSHED_LISTEN" (printf "127.0.0.1:%d" (int .Values.port)) }}
  {{- $_ := set $env "SNOWSHED_ADMIN" (printf "0.0.0.0:%d" (int .Values.adminPort)) }}
  {{- $files := dict "passwordKey" "SNOWSHED_UPSTREAM_PASSWORD_FILE" "adminTokenKey" "SNOWSHED_ADMIN_TOKEN_FILE" "caKey" "SNOWSHED_UPSTREAM_CA" }}
  {{- range $setting, $name := $files }}
  {{- with and $.Values.secret.name (get $.Values.secret $setting) }}
  {{- $_ := set $env $name (print "/run/secrets/snowshed/" .) }}
  {{- end }}
  {{- end }}
  {{- range $name, $value := .Values.env }}
  {{- $_ := set $env $name (kindIs "string" $value | ternary $value (toJson $value)) }}
  {{- end }}
  {{- range $name, $value := $env }}
  {{- with $value }}
  - name: {{ $name }}
    value: {{ toJson . }}
  {{- end }}
  {{- end }}
ports:
  - name: snowshed-admin
    containerPort: {{ .Values.adminPort }}
startupProbe:
  httpGet: {path: /healthz, port: {{ .Values.adminPort }}}
  periodSeconds: 1
  failureThreshold: 30
readinessProbe:
  httpGet: {path: /readyz, port: {{ .Values.adminPort }}}
  periodSeconds: 2
livenessProbe:
  httpGet: {path: /healthz, port: {{ .Values.adminPort }}}
  timeoutSeconds: 3
resources: {{- toYaml .Values.resources | nindent 2 }}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
{{- /* Whole folders are mounted, since the kubelet never updates a subPath. */}}
volumeMounts:
  - name: snowshed-config
    mountPath: /etc/snowshed
    readOnly: true
  {{- if .Values.secret.name }}
  - name: snowshed-secrets
    mountPath: /run/secrets/snowshed
    readOnly: true
  {{- end }}
{{- end }}

{{/* The volumes that the container mounts, as a list. */}}
{{- define "snowshed.volumes" -}}
- name: snowshed-config
  configMap:
    name: {{ include "snowshed.name" . }}-config
{{- with .Values.secret.name }}
- name: snowshed-secrets
  secret:
    secretName: {{ quote . }}
{{- end }}
{{- end }}

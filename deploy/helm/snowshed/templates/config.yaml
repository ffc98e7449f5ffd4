{{- if contains "@" (required "Set upstream to Redis's URL, such as redis://redis.default:6379." .Values.upstream) }}
{{- fail "upstream must hold no password, since every pod's spec would show it. Put the password in a Secret, and set secret.name." }}
{{- end }}
{{- /* A pod can mount only its own namespace's ConfigMaps. The name stays the same, so that running pods see changes. */}}
{{- range include "snowshed.namespaces" . | fromJsonArray }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "snowshed.name" $ }}-config
  namespace: {{ quote . }}
  labels: {{- include "snowshed.labels" $ | nindent 4 }}
data: {{- include "snowshed.configFiles" $ | fromJson | toYaml | nindent 2 }}
{{- end }}

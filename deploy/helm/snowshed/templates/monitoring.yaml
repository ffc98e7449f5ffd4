{{- /* files/ holds links to deploy/prometheus and deploy/grafana, which `helm package` replaces with their contents. */}}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "snowshed.optionMetadata" (list . .Values.podMonitor) | nindent 2 }}
spec:
  namespaceSelector:
    matchNames: {{ include "snowshed.namespaces" . }}
  selector:
    matchLabels:
      snowshed/inject: {{ quote .Values.injection.labelValue }}
  podMetricsEndpoints:
    - port: snowshed-admin
      path: /metrics
      # A diagnosis stands for 15 s, so a longer interval could miss one.
      interval: 15s
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "snowshed.optionMetadata" (list . .Values.alerts) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "snowshed.optionMetadata" (list . .Values.dashboard) | nindent 2 }}
data:
  snowshed.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}

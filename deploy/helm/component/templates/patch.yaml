{{- /* Kustomize's users name Redis in their snowshed.toml, which a variable would override. */}}
{{- $chart := .Subcharts.snowshed }}
{{- $sidecar := dict "Chart" $chart.Chart "Release" $chart.Release "Values" (omit $chart.Values "upstream") -}}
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
        - {{ include "snowshed.container" $sidecar | indent 10 | trim }}
      volumes:
        {{- include "snowshed.volumes" $sidecar | nindent 8 }}

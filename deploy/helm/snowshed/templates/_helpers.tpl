{{- define "snowshed.name" -}}
{{ contains "snowshed" .Release.Name | ternary .Release.Name (print .Release.Name "-snowshed") }}
{{- end }}

{{- define "snowshed.labels" -}}
app.kubernetes.io/name: snowshed
app.kubernetes.io/instance: {{ quote .Release.Name }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The metadata of a monitoring object, given the root context and the option's values. */}}
{{- define "snowshed.optionMetadata" -}}
{{- $root := index . 0 -}}
name: {{ include "snowshed.name" $root }}
namespace: {{ quote $root.Release.Namespace }}
labels: {{- merge (dict) ((index . 1).labels | default dict) (include "snowshed.labels" $root | fromYaml) | toYaml | nindent 2 }}
{{- end }}

{{- define "snowshed.namespaces" -}}
{{ .Values.namespaces | default (list .Release.Namespace) | toJson }}
{{- end }}

{{/* The config files as a JSON object: snowshed.toml, none.toml and one for each of the rule sets. */}}
{{- define "snowshed.configFiles" -}}
{{- $files := dict "snowshed.toml" (include "snowshed.toml" .Values) "none.toml" "# No key is protected.\n" }}
{{- range $name, $rules := .Values.ruleSets }}
{{- $rules = mergeOverwrite (dict "observe" $.Values.observe) $rules }}
{{- $_ := set $files (print $name ".toml") (include "snowshed.toml" $rules) }}
{{- end }}
{{- toJson $files }}
{{- end }}

{{/* One config file. JSON's strings and lists are TOML's too. */}}
{{- define "snowshed.toml" -}}
observe = {{ toJson .observe }}
{{- with .preset }}
preset = {{ toJson . }}
{{- end }}
{{- with .config }}
{{ trimPrefix "\ufeff" . }}
{{- end }}
{{- range compact (kindIs "slice" .protect | ternary .protect (list .protect)) }}

[[rule]]
match = {{ toJson . }}
{{- end }}
{{ end }}

{{/* A value as a CEL literal. CEL wants one type throughout a list or a map, so each item is made dynamic. */}}
{{- define "snowshed.cel" -}}
{{- if kindIs "map" . -}}
{ {{- range $key, $value := . }}{{ toJson $key }}: dyn({{ include "snowshed.cel" $value }}), {{ end -}} }
{{- else if kindIs "slice" . -}}
[ {{- range . }}dyn({{ include "snowshed.cel" . }}), {{ end -}} ]
{{- else -}}
{{ toJson . }}
{{- end -}}
{{- end }}

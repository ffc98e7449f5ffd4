{{- /*
A running sidecar survives a bad file, but a new one would not start, and nor would its application.
So this hook tries each file first, along with the image, the Secret and the container's settings.
The files travel in the pod's annotations, since the ConfigMap must not change until they have passed.
*/}}
{{- if .Values.checkRules }}
{{- $files := omit (include "snowshed.configFiles" . | fromJson) "none.toml" }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "snowshed.name" . }}-check
  namespace: {{ include "snowshed.namespaces" . | fromJsonArray | first | quote }}
  labels: {{- include "snowshed.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
    {{- toYaml $files | nindent 4 }}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- with .Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  containers:
    {{- range $file, $_ := $files }}
    {{- $container := omit (include "snowshed.container" $ | fromYaml) "restartPolicy" "ports" "startupProbe" "readinessProbe" "livenessProbe" }}
    {{- $_ := set (first $container.env) "value" (print "/etc/snowshed/" $file) }}
    - {{ merge (dict "name" (trimSuffix ".toml" $file) "args" (list "check")) $container | toJson }}
    {{- end }}
  volumes:
    - name: snowshed-config
      downwardAPI:
        items:
          {{- range $file, $_ := $files }}
          - path: {{ $file }}
            fieldRef:
              fieldPath: metadata.annotations['{{ $file }}']
          {{- end }}
    {{- range include "snowshed.volumes" . | fromYamlArray | rest }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{- if .Values.injection.enabled }}
{{- $version := "" }}
{{- range list "v1beta1" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}
{{- $version = . }}
{{- end }}
{{- end }}
{{- if not $version }}
{{- fail "This cluster does not serve MutatingAdmissionPolicy. Set injection.enabled=false, and add the sidecar with the named template or the Kustomize component. For `helm template`, add --api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy." }}
{{- end }}
{{- /* Policies belong to no namespace, so the name tells apart releases that are named alike. */}}
{{- $name := printf "%s.%s" (include "snowshed.name" .) .Release.Namespace }}
{{- $withSecret := dict "Chart" .Chart "Release" .Release "Values" (deepCopy .Values) }}
{{- $_ := set $withSecret.Values "secret" (merge (dict "name" "any") .Values.secret) }}
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "snowshed.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  # A webhook that runs later may be what adds the label.
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
    objectSelector:
      matchLabels:
        snowshed/inject: {{ quote .Values.injection.labelValue }}
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: In
          values: {{ include "snowshed.namespaces" . }}
  matchConditions:
    - name: has-no-sidecar-yet
      expression: >-
        !object.spec.?initContainers.orValue([]).exists(it, it.name == "snowshed")
        && !object.spec.containers.exists(it, it.name == "snowshed")

  # failurePolicy covers only an expression that fails. A patch that made the pod invalid would still
  # block it, so every annotation is checked here, and one that is wrong is left out with a warning.
  variables:
    - name: annotations
      expression: object.metadata.?annotations.orValue({})
    - name: obstacle
      expression: >-
        object.spec.?hostNetwork.orValue(false) ? "the pod uses the node's network"
        : object.spec.?os.?name.orValue("") == "windows" ? "the pod runs on Windows"
        : "kubernetes.io/config.mirror" in variables.annotations ? "a static pod cannot mount a ConfigMap"
        : object.spec.?volumes.orValue([]).exists(it, it.name in ["snowshed-config", "snowshed-secrets"])
          ? "the pod has a volume named snowshed-config or snowshed-secrets"
        : ""

    - name: rulesFile
      expression: variables.annotations[?"snowshed/rules"].orValue("snowshed") + ".toml"
    - name: hasKnownRules
      expression: variables.rulesFile in {{ include "snowshed.configFiles" . | fromJson | keys | sortAlpha | toJson }}

    - name: askedSecret
      expression: variables.annotations[?"snowshed/secret"]
    - name: hasBadSecret
      expression: variables.askedSecret.optMap(it, format.dns1123Subdomain().validate(it).hasValue()).orValue(false)
    - name: secret
      expression: >-
        (variables.hasBadSecret ? optional.none() : variables.askedSecret).orValue({{ toJson .Values.secret.name }})

    {{- range $kind := list "requests" "limits" }}
    {{- $defaults := dict }}
    {{- range $resource, $amount := get ($.Values.resources | default dict) $kind | default dict }}
    {{- $_ := set $defaults $resource (toJson $amount | trimAll "\"") }}
    {{- end }}
    - name: default_{{ $kind }}
      expression: >-
        {{ toJson $defaults }}
    - name: {{ $kind }}
      expression: >-
        {
          {{- range $resource := concat (list "cpu" "memory") (keys $defaults) | uniq | sortAlpha }}
          ?"{{ $resource }}": variables.annotations[?"snowshed/{{ $resource }}-{{ trimSuffix "s" $kind }}"]
            .or(variables.default_{{ $kind }}[?"{{ $resource }}"]),
          {{- end }}
        }
    {{- end }}
    - name: hasValidResources
      expression: >-
        [variables.requests, variables.limits].all(amounts, amounts.all(it,
          isQuantity(amounts[it]) && !quantity(amounts[it]).isLessThan(quantity("0"))))
        && variables.requests.all(it, !(it in variables.limits)
          || !quantity(variables.requests[it]).isGreaterThan(quantity(variables.limits[it])))
    # A pod with resources of its own shares them among its containers, whose own might not fit in them.
    - name: resources
      expression: >-
        has(object.spec.resources) ? {}
        : variables.hasValidResources ? {"requests": variables.requests, "limits": variables.limits}
        : {"requests": variables.default_requests, "limits": variables.default_limits}

    - name: warning
      expression: >-
        variables.obstacle != "" ? "no sidecar was added, since " + variables.obstacle : [
          variables.hasKnownRules ? "" : "snowshed/rules names no rule set, so nothing is protected",
          variables.hasBadSecret ? "snowshed/secret is not a Secret's name, and was ignored" : "",
          variables.hasValidResources ? ""
            : "the resource annotations were ignored: each needs a quantity, and no request may exceed its limit"
        ].filter(it, it != "").join("; ")

  mutations:
    # The warning goes first, while the variables still describe the pod as it came.
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          variables.warning == "" ? Object{}
          : Object{metadata: Object.metadata{annotations: {"snowshed/warning": variables.warning}}}
    # One patch adds everything, so that a failure adds nothing. The sidecar goes first, since other
    # init containers, such as a migration, may use the cache.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          variables.obstacle != "" ? [] :
          (has(object.spec.initContainers) ? [] : [JSONPatch{op: "add", path: "/spec/initContainers", value: []}])
          + (has(object.spec.volumes) ? [] : [JSONPatch{op: "add", path: "/spec/volumes", value: []}])
          + [
            JSONPatch{op: "add", path: "/spec/initContainers/0", value: variables.secret == ""
              ? {{ include "snowshed.container" . | fromYaml | include "snowshed.cel" }}
              : {{ include "snowshed.container" $withSecret | fromYaml | include "snowshed.cel" }}},
            JSONPatch{op: "add", path: "/spec/initContainers/0/env/0/value",
              value: "/etc/snowshed/" + (variables.hasKnownRules ? variables.rulesFile : "none.toml")},
            JSONPatch{op: "add", path: "/spec/initContainers/0/resources", value: variables.resources},
            JSONPatch{op: "add", path: "/spec/volumes/-",
              value: {{ include "snowshed.volumes" . | fromYamlArray | first | include "snowshed.cel" }}}
          ]
          + (variables.secret == "" ? [] : [
            JSONPatch{op: "add", path: "/spec/volumes/-",
              value: {"name": dyn("snowshed-secrets"), "secret": dyn({"secretName": variables.secret})}}
          ])
          {{- with .Values.image.pullSecrets }}
          + (has(object.spec.imagePullSecrets) ? [] : [JSONPatch{op: "add", path: "/spec/imagePullSecrets", value: []}])
          + {{ toJson . }}.filter(name, !object.spec.?imagePullSecrets.orValue([]).exists(it, it.name == name))
            .map(name, JSONPatch{op: "add", path: "/spec/imagePullSecrets/-", value: {"name": name}})
          {{- end }}
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "snowshed.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
{{- end }}

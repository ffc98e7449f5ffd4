# docs/kubernetes.md explains these values.

image:
  # Required, except in a chart from a release, which names that release's image.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets, which are added to the pod's imagePullSecrets.
  pullSecrets: []

# Required: Redis's URL, such as redis://redis.default:6379. Its password goes in `secret`.
upstream: ""

# These four are the default rules. Running pods follow a change to them without a restart.
# A framework's preset, such as django, or a list of presets.
preset: []
# Patterns of keys to protect with default settings, such as "cache:*".
protect: []
# Further settings and rules in TOML, as in: --set-file config=snowshed.toml
config: ""
# While this is true, the rules only count what they would do.
observe: true

# Other rules by name, which a pod chooses with the annotation snowshed/rules.
# Each has its own preset, protect and config, and follows `observe` above unless it sets its own.
ruleSets: {}

# Runs `snowshed check` on all rules before an install or upgrade changes anything.
checkRules: true

# A Secret in each of the namespaces. A key that is set to "" is not used.
secret:
  name: ""
  passwordKey: redis-password
  adminTokenKey: ""
  caKey: ""

# Where the application connects, on 127.0.0.1.
port: 6380
# Metrics, probes and the dashboard, on the pod's address.
adminPort: 9380

# Further variables, such as SNOWSHED_UPSTREAM_USER: snowshed.
env: {}

# There is no CPU limit, since throttling would stall every cache read.
resources:
  requests:
    cpu: 100m
    memory: 16Mi
  limits:
    memory: 128Mi

securityContext:
  runAsNonRoot: true
  # This overrides a pod's own runAsUser, which may be 0. On OpenShift, set it to null.
  runAsUser: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault

# The namespaces whose pods can have the sidecar. By default, only the release's own.
namespaces: []

injection:
  # Turn this off on a cluster that does not serve MutatingAdmissionPolicy.
  enabled: true
  # The value of the label snowshed/inject. Give each release in a namespace its own.
  labelValue: enabled

# For the Prometheus Operator. `labels` are those that your Prometheus selects by.
podMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard loader.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

.PHONY: run test test-servers test-hosted test-clients test-dashboard screenshot fuzz simulate lint drill bench component check-deploy check-package

# A throwaway Redis with snowshed in front of it. PORT=6381 moves snowshed.
run:
	@scripts/run.sh

# Every test. ONLY=cluster runs those with that word in their name.
test:
	@scripts/test.sh $(ONLY)

# The black-box tests on Redis 8 and Valkey.
test-servers:
	@scripts/test-servers.sh $(ONLY)

# The wire tests behind stand-ins for hosted services. PROFILE picks from: enterprise azure serverless upstash dragonfly.
test-hosted:
	@scripts/test-hosted.sh $(ONLY)

# The real frameworks and libraries of docs/frameworks.md. ONLY=django picks by name.
test-clients:
	@scripts/test-clients.sh $(ONLY)

# The dashboard in headless Chromium. ONLY=phone picks by name.
test-dashboard:
	@scripts/dashboard.sh test $(ONLY)

# Redraws docs/dashboard.png from five minutes of made-up traffic.
screenshot:
	@scripts/dashboard.sh screenshot

# Each target for FUZZ_SECONDS, by default 60. ONLY picks from: request reply envelope.
fuzz:
	@scripts/fuzz.sh $(ONLY)

# Random sites in the simulator, each beside plain Redis. SEEDS=200 runs fewer, and SEED=7,9 just those.
simulate:
	@scripts/simulate.sh

lint:
	@scripts/lint.sh

# The same application with and without snowshed, in about 12 minutes. ONLY="cold hot" picks from:
# collapse cold hot avalanche pooled flush expire outage failover scanner, and big-filter, which runs only when named.
# docs/drill.md lists the variables that choose one application, size, load or binary.
drill:
	@scripts/drill.sh $(ONLY)

# Throughput, round trips, CPU, latency and memory beside other proxies. docs/performance.md lists the variables. ONLY picks from:
# commands pipelines cpu unpinned latency rules admin miss site deployments redis idle local memory missing-keys.
bench:
	@scripts/bench.sh $(ONLY)

# Renders the Kustomize component again, after a change to the chart's sidecar.
component:
	@patch=$$(scripts/component.sh) && printf '%s\n' "$$patch" >deploy/kubernetes/sidecar/patch.yaml

# The files in deploy/, with the chart on a real API server. ONLY=Admission runs just the chart's tests of that name.
check-deploy:
	@scripts/check-deploy.sh $(ONLY)

# Every way that snowshed is shipped, with a release build. BUILD_PROFILE=dev uses a debug build instead.
check-package:
	@scripts/check-package.sh

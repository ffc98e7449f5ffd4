# promtool test rules alerts.test.yml. Each case has series that must fire its alert, and series that must not.
rule_files: [alerts.yml]
tests:
  - name: only a sidecar that is down
    interval: 1m
    input_series:
      - { series: 'up{job="web", instance="a"}', values: 1 0x9 }
      - { series: 'snowshed_build_info{job="web", instance="a"}', values: 1 stale }
      - { series: 'up{job="web", instance="other"}', values: 0x10 }
    alert_rule_test:
      - alertname: SnowshedDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, job: web, instance: a }
            exp_annotations:
              summary: The sidecar a does not answer scrapes.

  - name: an outage, and not a blip
    interval: 1m
    input_series:
      - { series: 'snowshed_upstream_up{job="web", instance="a"}', values: 1 0 0 }
      - { series: 'snowshed_upstream_up{job="web", instance="b"}', values: 1 1 0 }
    alert_rule_test:
      - alertname: SnowshedRedisDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, job: web, instance: a }
            exp_annotations:
              summary: The sidecar a cannot reach Redis.

  - name: an avalanche that one scrape saw
    interval: 1m
    input_series:
      - { series: 'snowshed_diagnosis{job="web", rule="posts", state="flush"}', values: 0 1 0 }
      - { series: 'snowshed_diagnosis{job="web", rule="feeds", state="avalanche"}', values: 0 0 0 }
    alert_rule_test:
      - alertname: SnowshedAvalanche
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, job: web, rule: posts }
            exp_annotations:
              summary: Most reads of posts have begun to miss. Cap the queries with max_fills.

  - name: a full Redis, once for all rules
    interval: 1m
    input_series:
      - { series: 'snowshed_diagnosis{job="web", rule="posts", state="redis_full"}', values: 0 1 1 }
      - { series: 'snowshed_diagnosis{job="web", rule="feeds", state="redis_full"}', values: 0 1 1 }
    alert_rule_test:
      - alertname: SnowshedRedisFull
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, job: web }
            exp_annotations:
              summary: Redis refuses fills. Raise maxmemory, or set a maxmemory-policy that evicts.

  - name: penetration that lasts
    interval: 1m
    input_series:
      - { series: 'snowshed_diagnosis{job="web", rule="posts", state="penetration"}', values: 1x5 }
      - { series: 'snowshed_diagnosis{job="web", rule="feeds", state="penetration"}', values: 0 0 0 0 1 0 }
    alert_rule_test:
      - alertname: SnowshedPenetration
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, job: web, rule: posts }
            exp_annotations:
              summary: Most misses of posts are never filled. Set absent, with valid, range or bloom.

  - name: breakdowns that recur
    interval: 1m
    input_series:
      - { series: 'snowshed_diagnosis{job="web", rule="posts", state="breakdown"}', values: 1 0 1 0 1 0 1 0 1 0 1 0 }
      - { series: 'snowshed_diagnosis{job="web", rule="feeds", state="breakdown"}', values: 0x9 1 0 }
    alert_rule_test:
      - alertname: SnowshedBreakdown
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, job: web, rule: posts }
            exp_annotations:
              summary: Reads of posts keep piling up on single keys. SNOWSHED RULES names the key and the cure.

  - name: a low hit rate, where stale values count and a trickle does not
    interval: 1m
    input_series:
      - { series: 'snowshed_hits_total{job="web", rule="posts"}', values: 0+300x30 }
      - { series: 'snowshed_stale_served_total{job="web", rule="posts"}', values: 0+0x30 }
      - { series: 'snowshed_misses_total{job="web", rule="posts"}', values: 0+300x30 }
      - { series: 'snowshed_hits_total{job="web", rule="feeds"}', values: 0+300x30 }
      - { series: 'snowshed_stale_served_total{job="web", rule="feeds"}', values: 0+1200x30 }
      - { series: 'snowshed_misses_total{job="web", rule="feeds"}', values: 0+300x30 }
      - { series: 'snowshed_hits_total{job="web", rule="rare"}', values: 0+0x30 }
      - { series: 'snowshed_stale_served_total{job="web", rule="rare"}', values: 0+0x30 }
      - { series: 'snowshed_misses_total{job="web", rule="rare"}', values: 0+10x30 }
    alert_rule_test:
      - alertname: SnowshedLowHitRate
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, job: web, rule: posts }
            exp_annotations:
              summary: 50% of the reads of posts miss.

  - name: waiting that mostly saves nothing, and a cap that lasts
    interval: 1m
    input_series:
      - { series: 'snowshed_hold_seconds_sum{job="web", rule="posts"}', values: 0+60x30 }
      - { series: 'snowshed_held_in_vain_seconds_total{job="web", rule="posts"}', values: 0+40x30 }
      - { series: 'snowshed_hold_seconds_sum{job="web", rule="feeds"}', values: 0+60x30 }
      - { series: 'snowshed_held_in_vain_seconds_total{job="web", rule="feeds"}', values: 0+5x30 }
      - { series: 'snowshed_automatic_cap{job="web"}', values: 0 8 8 8 0 }
    alert_rule_test:
      - alertname: SnowshedHoldsInVain
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, job: web, rule: posts }
            exp_annotations:
              summary: Most of the waiting under posts saves no query. SNOWSHED SHAPES says why.
      - alertname: SnowshedFillsCapped
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: warning, job: web }
            exp_annotations:
              summary: The database slows down under its fills, so sidecars are capping them.

  - name: many timeouts, and not a few
    interval: 1m
    input_series:
      - { series: 'snowshed_reads_held_total{job="web", rule="posts"}', values: 0+100x30 }
      - { series: 'snowshed_holds_timed_out_total{job="web", rule="posts"}', values: 0+50x30 }
      - { series: 'snowshed_reads_held_total{job="web", rule="feeds"}', values: 0+100x30 }
      - { series: 'snowshed_holds_timed_out_total{job="web", rule="feeds"}', values: 0+5x30 }
    alert_rule_test:
      - alertname: SnowshedHoldsTimingOut
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, job: web, rule: posts }
            exp_annotations:
              summary: Fills of posts outlast wait, so held reads query the database after all.

  - name: overflows that go on
    interval: 1m
    input_series:
      - { series: 'snowshed_overflows_total{job="web", rule="posts"}', values: 0+5x10 }
      - { series: 'snowshed_overflows_total{job="web", rule="feeds"}', values: 0 5x9 }
    alert_rule_test:
      - alertname: SnowshedOverflowing
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, job: web, rule: posts }
            exp_annotations:
              summary: Reads of posts find no fill permit within wait.

  - name: a rule left degraded
    interval: 1m
    input_series:
      - { series: 'snowshed_degraded{job="web", rule="posts"}', values: 1x31 }
      - { series: 'snowshed_degraded{job="web", rule="feeds"}', values: 0x20 1x10 }
    alert_rule_test:
      - alertname: SnowshedRuleDegraded
        eval_time: 31m
        exp_alerts:
          - exp_labels: { severity: warning, job: web, rule: posts }
            exp_annotations:
              summary: The rule posts has been degraded for half an hour.

  - name: a filter that stays inactive
    interval: 1m
    input_series:
      - { series: 'snowshed_filters_inactive{job="web"}', values: 1x11 }
      - { series: 'snowshed_filters_inactive{job="shop"}', values: 1 0x10 }
    alert_rule_test:
      - alertname: SnowshedFilterInactive
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, job: web }
            exp_annotations:
              summary: A Bloom filter refuses nothing until the next snowshed bloom load.

  - name: a sidecar that is nearly full
    interval: 1m
    input_series:
      - { series: 'snowshed_connected_clients{job="web", instance="a"}', values: 95x6 }
      - { series: 'snowshed_max_clients{job="web", instance="a"}', values: 100x6 }
      - { series: 'snowshed_connected_clients{job="web", instance="b"}', values: 95x6 }
      - { series: 'snowshed_max_clients{job="web", instance="b"}', values: 1000x6 }
    alert_rule_test:
      - alertname: SnowshedNearMaxClients
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, job: web, instance: a }
            exp_annotations:
              summary: The sidecar a is close to max_clients.

  - name: refused writes
    interval: 1m
    input_series:
      - { series: 'snowshed_diagnosis{job="web", instance="a", rule="posts", state="writes_refused"}', values: 0 1 1 }
      - { series: 'snowshed_diagnosis{job="web", instance="b", rule="posts", state="writes_refused"}', values: 0 0 0 }
    alert_rule_test:
      - alertname: SnowshedWritesRefused
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, job: web, instance: a }
            exp_annotations:
              summary: Redis refuses the fills that come through a.

  - name: reads turned away, unless their rule is degraded
    interval: 1m
    input_series:
      - { series: 'snowshed_diagnosis{job="web", instance="a", rule="posts", state="turning_away"}', values: 1x5 }
      - { series: 'snowshed_diagnosis{job="web", instance="b", rule="posts", state="turning_away"}', values: 1x5 }
      - { series: 'snowshed_degraded{job="web", instance="b", rule="posts"}', values: 1x5 }
    alert_rule_test:
      - alertname: SnowshedTurningAway
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, job: web, instance: a, rule: posts }
            exp_annotations:
              summary: Reads of posts get errors or fallbacks on a.

  - name: one slow sidecar
    interval: 1m
    input_series:
      - { series: 'snowshed_command_seconds_count{job="web", instance="a"}', values: 0+100x12 }
      - { series: 'snowshed_command_seconds_bucket{job="web", instance="a", le="0.025"}', values: 0+80x12 }
      - { series: 'snowshed_command_seconds_count{job="web", instance="b"}', values: 0+100x12 }
      - { series: 'snowshed_command_seconds_bucket{job="web", instance="b", le="0.025"}', values: 0+99x12 }
    alert_rule_test:
      - alertname: SnowshedSlowCommands
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, job: web, instance: a }
            exp_annotations:
              summary: Over a tenth of the commands through a take more than 25 ms.

  - name: a failed reload that nobody has mended
    interval: 1m
    input_series:
      - { series: 'snowshed_last_reload_failed{job="web", instance="a"}', values: 1x4 }
      - { series: 'snowshed_last_reload_failed{job="web", instance="b"}', values: 1 1 0 0 0 }
    alert_rule_test:
      - alertname: SnowshedReloadFailed
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: warning, job: web, instance: a }
            exp_annotations:
              summary: The sidecar a has refused its new settings. SNOWSHED FLEET says why.

  - name: the odd sidecar out
    interval: 1m
    input_series:
      - { series: 'snowshed_config_info{job="web", instance="a", config="x"}', values: 1x40 }
      - { series: 'snowshed_config_info{job="web", instance="b", config="y"}', values: 1x40 }
      - { series: 'snowshed_config_info{job="web", instance="c", config="y"}', values: 1x40 }
    alert_rule_test:
      - alertname: SnowshedOtherRules
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, job: web, instance: a, config: x }
            exp_annotations:
              summary: The sidecar a has other rules than most of its job.

  - name: a rule that is off by order, and not by its settings
    interval: 1m
    input_series:
      - { series: 'snowshed_switched{job="web", instance="a", rule="posts"}', values: 1x70 }
      - { series: 'snowshed_observing{job="web", instance="a", rule="posts"}', values: 1x70 }
      - { series: 'snowshed_switched{job="web", instance="a", rule="feeds"}', values: 0x70 }
      - { series: 'snowshed_observing{job="web", instance="a", rule="feeds"}', values: 1x70 }
    alert_rule_test:
      - alertname: SnowshedSwitchedOff
        eval_time: 65m
        exp_alerts:
          - exp_labels: { severity: warning, job: web, rule: posts }
            exp_annotations:
              summary: SNOWSHED PROTECT has kept posts off for an hour.

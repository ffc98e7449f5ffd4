# Add this file to `rule_files`. Scrape every 15 s or more often: a diagnosis stands for 15 s.
groups:
  - name: snowshed
    rules:
      - alert: SnowshedDown
        # Finds the sidecars by what they last reported, so that the job may have any name.
        expr: up == 0 and on (job, instance) last_over_time(snowshed_build_info[1h])
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The sidecar {{ $labels.instance }} does not answer scrapes.

      - alert: SnowshedRedisDown
        expr: snowshed_upstream_up == 0
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: The sidecar {{ $labels.instance }} cannot reach Redis.

      - alert: SnowshedAvalanche
        expr: max by (job, rule) (max_over_time(snowshed_diagnosis{state=~"avalanche|flush|restart"}[2m])) == 1
        labels:
          severity: critical
        annotations:
          summary: Most reads of {{ $labels.rule }} have begun to miss. Cap the queries with max_fills.

      - alert: SnowshedRedisFull
        expr: max by (job) (max_over_time(snowshed_diagnosis{state="redis_full"}[1m])) == 1
        labels:
          severity: critical
        annotations:
          summary: Redis refuses fills. Raise maxmemory, or set a maxmemory-policy that evicts.

      - alert: SnowshedPenetration
        expr: max by (job, rule) (max_over_time(snowshed_diagnosis{state="penetration"}[1m])) == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Most misses of {{ $labels.rule }} are never filled. Set absent, with valid, range or bloom.

      - alert: SnowshedBreakdown
        expr: max by (job, rule) (max_over_time(snowshed_diagnosis{state="breakdown"}[2m])) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Reads of {{ $labels.rule }} keep piling up on single keys. SNOWSHED RULES names the key and the cure.

      - alert: SnowshedLowHitRate
        expr: |
          sum by (job, rule) (rate(snowshed_misses_total[5m]))
            / (sum by (job, rule) (
                rate(snowshed_hits_total[5m]) + rate(snowshed_stale_served_total[5m]) + rate(snowshed_misses_total[5m])
              ) > 1)
            > 0.2
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: '{{ $value | humanizePercentage }} of the reads of {{ $labels.rule }} miss.'

      - alert: SnowshedHoldsTimingOut
        expr: |
          sum by (job, rule) (rate(snowshed_holds_timed_out_total[5m]))
            / (sum by (job, rule) (rate(snowshed_reads_held_total[5m])) > 0.1)
            > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Fills of {{ $labels.rule }} outlast wait, so held reads query the database after all.

      - alert: SnowshedHoldsInVain
        expr: |
          sum by (job, rule) (rate(snowshed_held_in_vain_seconds_total[5m]))
            / (sum by (job, rule) (rate(snowshed_hold_seconds_sum[5m])) > 0.1)
            > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Most of the waiting under {{ $labels.rule }} saves no query. SNOWSHED SHAPES says why.

      - alert: SnowshedFillsCapped
        expr: max by (job) (snowshed_automatic_cap) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The database slows down under its fills, so sidecars are capping them.

      - alert: SnowshedOverflowing
        expr: sum by (job, rule) (rate(snowshed_overflows_total[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Reads of {{ $labels.rule }} find no fill permit within wait.

      - alert: SnowshedRuleDegraded
        expr: max by (job, rule) (snowshed_degraded) == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The rule {{ $labels.rule }} has been degraded for half an hour.

      - alert: SnowshedFilterInactive
        expr: max by (job) (snowshed_filters_inactive) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A Bloom filter refuses nothing until the next snowshed bloom load.

      - alert: SnowshedNearMaxClients
        expr: snowshed_connected_clients / snowshed_max_clients > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The sidecar {{ $labels.instance }} is close to max_clients.

      - alert: SnowshedWritesRefused
        expr: max by (job, instance) (max_over_time(snowshed_diagnosis{state="writes_refused"}[1m])) == 1
        labels:
          severity: critical
        annotations:
          summary: Redis refuses the fills that come through {{ $labels.instance }}.

      - alert: SnowshedTurningAway
        expr: |
          max by (job, instance, rule) (max_over_time(snowshed_diagnosis{state="turning_away"}[1m])) == 1
            unless on (job, instance, rule) max_over_time(snowshed_degraded[2m]) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Reads of {{ $labels.rule }} get errors or fallbacks on {{ $labels.instance }}.

      - alert: SnowshedSlowCommands
        expr: |
          sum by (job, instance) (rate(snowshed_command_seconds_bucket{le="0.025"}[5m]))
            / (sum by (job, instance) (rate(snowshed_command_seconds_count[5m])) > 0.1)
            < 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Over a tenth of the commands through {{ $labels.instance }} take more than 25 ms.

      - alert: SnowshedReloadFailed
        expr: snowshed_last_reload_failed == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The sidecar {{ $labels.instance }} has refused its new settings. SNOWSHED FLEET says why.

      - alert: SnowshedOtherRules
        # Fires for each sidecar whose rules no more than half of its job has.
        expr: |
          snowshed_config_info and on (job, config) (
            count by (job, config) (snowshed_config_info) * 2
              <= on (job) group_left count by (job) (snowshed_config_info)
          )
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The sidecar {{ $labels.instance }} has other rules than most of its job.

      - alert: SnowshedSwitchedOff
        expr: max by (job, rule) (snowshed_switched * snowshed_observing) == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: SNOWSHED PROTECT has kept {{ $labels.rule }} off for an hour.

# Clusters are told apart by the label `namespace`. With one cluster, it may be absent.
groups:
  - name: watchd-cluster
    rules:
      - alert: WatchdClusterGone
        expr: |
          count by (namespace) (last_over_time(watchd_build_info[6h]))
          unless count by (namespace) (watchd_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No member of watchd answers, and its slot may be filling the source's disk.
          runbook_url: docs/runbook.md#watchdclustergone

      - alert: WatchdNoLeader
        expr: |
          count by (namespace) (watchd_build_info)
          unless max by (namespace) (watchd_coordinator_is_leader) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The coordinators have no leader, so caches do not serve as owners and nothing fails over.
          runbook_url: docs/runbook.md#watchdnoleader

      - alert: WatchdCoordinatorSilent
        expr: max by (namespace) (watchd_coordinators{state="silent"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The leader does not hear {{ $value }} of the coordinators.
          runbook_url: docs/runbook.md#watchdcoordinatorsilent

      - alert: WatchdElectionsFrequent
        expr: |
          max by (namespace) (watchd_coordinator_term)
          - min by (namespace) (min_over_time(watchd_coordinator_term[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: The coordinators held {{ $value }} elections in 15 minutes.
          runbook_url: docs/runbook.md#watchdelectionsfrequent

      - alert: WatchdLeasesExpiring
        expr: sum by (namespace, holder) (increase(watchd_lease_expiries_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Leases of {{ $labels.holder }}s keep expiring.
          runbook_url: docs/runbook.md#watchdleasesexpiring

      - alert: WatchdTooFewNodes
        expr: max by (namespace) (watchd_nodes{state="live"}) < 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Live nodes are down to {{ $value }}, so no range has a standby.
          runbook_url: docs/runbook.md#watchdtoofewnodes

      - alert: WatchdRangesUnavailable
        expr: max by (namespace) (watchd_ranges{state="unavailable"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No node can serve {{ $value }} of the ranges.
          runbook_url: docs/runbook.md#watchdrangesunavailable

      - alert: WatchdRangesDegraded
        expr: max by (namespace) (watchd_ranges{state="degraded"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Copies are missing for {{ $value }} of the ranges.
          runbook_url: docs/runbook.md#watchdrangesdegraded

  - name: watchd-source
    rules:
      - alert: WatchdSourceNotStreaming
        expr: |
          count by (namespace) (watchd_build_info)
          unless max by (namespace) (watchd_reader_streaming) == 1
          unless max by (namespace) (watchd_reader_halted) == 1
          unless max by (namespace) (watchd_source_detached) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: watchd is not reading PostgreSQL, so every consumer is stale.
          runbook_url: docs/runbook.md#watchdsourcenotstreaming

      - alert: WatchdReaderHalted
        expr: max by (namespace) (watchd_reader_halted) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The history was lost, and the reader waits for `watchd source attach`.
          runbook_url: docs/runbook.md#watchdreaderhalted

      - alert: WatchdSourceDetached
        expr: max by (namespace) (watchd_source_detached) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The source is still detached, so every consumer is stale.
          runbook_url: docs/runbook.md#watchdsourcedetached

      - alert: WatchdHistoryLost
        expr: |
          max by (namespace) (watchd_source_histories_lost)
          > min by (namespace) (min_over_time(watchd_source_histories_lost[15m]))
        labels: {severity: warning}
        annotations:
          summary: A new history began, and every consumer had to load again.
          runbook_url: docs/runbook.md#watchdhistorylost

      - alert: WatchdRetainedWalHigh
        expr: max by (namespace) (watchd_source_retained_wal_bytes / watchd_source_wal_budget_bytes) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The slot keeps {{ $value | humanizePercentage }} of the WAL budget.
          runbook_url: docs/runbook.md#watchdretainedwalhigh

      - alert: WatchdRetainedWalOverBudget
        expr: max by (namespace) (watchd_source_retained_wal_bytes / watchd_source_wal_budget_bytes) > 1.25
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The slot keeps {{ $value | humanizePercentage }} of the WAL budget, and could fill the source's disk.
          runbook_url: docs/runbook.md#watchdretainedwaloverbudget

      - alert: WatchdReaderLagging
        expr: max by (namespace) (watchd_reader_lag_bytes) > 256 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The reader is {{ $value | humanize1024 }}B of WAL behind PostgreSQL.
          runbook_url: docs/runbook.md#watchdreaderlagging

      - alert: WatchdTableRefused
        expr: max by (namespace) (watchd_tables{state="refused"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: watchd cannot serve {{ $value }} of the published tables.
          runbook_url: docs/runbook.md#watchdtablerefused

  - name: watchd-members
    rules:
      - alert: WatchdTargetDown
        expr: up{job=~".*watchd.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape {{ or $labels.pod $labels.instance }}.
          runbook_url: docs/runbook.md#watchdtargetdown

      - alert: WatchdMemberNotReady
        expr: watchd_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.pod $labels.instance }} runs, but is not part of the cluster."
          runbook_url: docs/runbook.md#watchdmembernotready

      - alert: WatchdNodeCutOff
        expr: |
          watchd_node_cut_off == 1
          and on (namespace) watchd_reader_streaming == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.pod $labels.instance }} does not hear the reader."
          runbook_url: docs/runbook.md#watchdnodecutoff

      - alert: WatchdNodeLagging
        expr: max by (namespace, name) (watchd_node_lag_bytes) > 256 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} is {{ $value | humanize1024 }}B of WAL behind the reader."
          runbook_url: docs/runbook.md#watchdnodelagging

      - alert: WatchdDiskLow
        expr: watchd_disk_free_bytes / watchd_disk_size_bytes < 0.15
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The disk of {{ or $labels.pod $labels.instance }} has {{ $value | humanizePercentage }} free.
          runbook_url: docs/runbook.md#watchddisklow

      - alert: WatchdDiskDamaged
        expr: watchd_node_disk_damaged == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.pod $labels.instance }} found damage on its disk."
          runbook_url: docs/runbook.md#watchddiskdamaged

      - alert: WatchdCertificateExpiring
        expr: min by (namespace) (watchd_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A member's certificate expires in {{ $value | humanizeDuration }}.
          runbook_url: docs/runbook.md#watchdcertificateexpiring

      - alert: WatchdReloadFailing
        expr: watchd_reload_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.pod $labels.instance }} cannot load its {{ $labels.file }}, and goes on with the old."
          runbook_url: docs/runbook.md#watchdreloadfailing

      - alert: WatchdRefusalsHigh
        expr: sum by (namespace, cause) (rate(watchd_refusals_total[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Members refuse {{ $value | humanize }} calls a second, as {{ $labels.cause }}.
          runbook_url: docs/runbook.md#watchdrefusalshigh

  - name: watchd-consumers
    rules:
      - alert: WatchdResyncs
        expr: |
          sum by (namespace, reason) (
            increase(watchd_node_resyncs_total{reason!~"initial|selection_widened"}[15m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: Consumers had to load again, for the reason {{ $labels.reason }}.
          runbook_url: docs/runbook.md#watchdresyncs

      - alert: WatchdCacheRangesUnowned
        expr: |
          max by (namespace, group) (watchd_group_ranges{state="unowned"}) > 0
          and max by (namespace, group) (watchd_group_members) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No member of {{ $labels.group }} owns {{ $value }} of its ranges.
          runbook_url: docs/runbook.md#watchdcacherangesunowned

      - alert: WatchdCacheReadsFailing
        expr: |
          sum by (namespace, job) (
            rate(watchd_sdk_read_failures_total{cause=~"stale|lease_lapsed"}[2m])
          ) > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: In {{ $labels.job }}, {{ $value | humanize }} reads a second cannot be proved fresh.
          runbook_url: docs/runbook.md#watchdcachereadsfailing

      - alert: WatchdDeliverySlow
        expr: |
          histogram_quantile(
            0.9, sum by (namespace, job, le) (rate(watchd_sdk_event_delay_seconds_bucket[5m]))
          ) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of changes take over {{ $value | humanizeDuration }} to reach {{ $labels.job }}.
          runbook_url: docs/runbook.md#watchddeliveryslow

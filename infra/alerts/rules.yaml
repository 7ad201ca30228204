# Prometheus rules. The Terraform module creates an alert policy for each rule, and requires `for` in minutes.
groups:
  - name: afterword
    rules:
      - alert: AfterwordDown
        expr: absent(afterword_commit_age_seconds{job="afterword"}) or (min(up{job="afterword"}) == 0)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The service, or one of its pods, has exported no metrics for five minutes.
          runbook: |
            Messages remain in Pub/Sub, and are lost only when its retention period ends.
            Run `kubectl describe pod`: a failed pod shows its last log lines, which name the remedy.
            If the pods are running, check that the Helm release is not `paused` and that its PodMonitoring exists.

      - alert: AfterwordRestarting
        expr: |
          max(resets(afterword_uptime_seconds{job="afterword"}[30m])) > 3
          or max(resets(afterword_uptime_seconds{job="afterword"}[3h])) > 5
        for: 0m
        labels: { severity: critical }
        annotations:
          summary: A pod has restarted more than three times in 30 minutes, or more than five times in three hours.
          runbook: |
            A restart loses no data, but delays the join by about a minute.
            Read the last line of `kubectl logs --previous`. With several pods, find the one whose error is not a peer failure.
            If a pod was OOMKilled, raise its memory limit.

      - alert: AfterwordNotCommitting
        expr: max(afterword_commit_age_seconds{job="afterword"}) > 60
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The service is running, but has not committed for five minutes.
          runbook: |
            The service is blocked on a dependency, which the log names. A restart will not fix it.
            If publishing fails, check Pub/Sub's status and quota.
            If it is waiting for a peer, check that every pod is running, with the same version and settings.

      - alert: AfterwordLagging
        expr: max by (subscription) (afterword_watermark_lag_seconds{job="afterword"}) > 900
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: A subscription's watermark lag has exceeded 15 minutes for 15 minutes.
          runbook: |
            Joins and windows are delayed, but nothing expires early. This lag is expected during a backfill.
            If the log reports failed pulls, run `afterword doctor`.
            If the subscription's backlog is growing and the pod uses a full core, add pods.

      - alert: AfterwordNoActivations
        expr: sum(increase(afterword_messages_total{job="afterword", input!~"outcomes|redrive"}[10m])) == 0
        for: 60m
        labels: { severity: critical }
        annotations:
          summary: No activation has been received for an hour.
          runbook: |
            Nothing is being scored, so a regression cannot be detected.
            Check that the agent has traffic, and that it has permission to publish to the input topic.
            If the agent has no traffic at night, add this alert to the Terraform module's `disabled_alerts`.

      - alert: AfterwordNoOutcomes
        expr: |
          sum(increase(afterword_messages_total{job="afterword", input="outcomes"}[23h])) == 0
          and count(afterword_watermark_lag_seconds{job="afterword", input="outcomes"}) > 0
          and sum(afterword_activations_waiting{job="afterword"} offset 23h) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Activations are waiting for outcomes, and no outcome has been received for 23 hours.
          runbook: |
            The watermark of a healthy, idle subscription advances, so these activations will become `no_outcome`.
            Fix the system that publishes outcomes, and publish the missing outcomes before their deadlines.

      # Relative to the most recently active subscription of the same kind. The two alerts above fire if all are idle.
      - alert: AfterwordSubscriptionSilent
        expr: |
          min by (subscription) (afterword_silence_seconds{job="afterword", input!="outcomes"})
            > 6 * 3600 + scalar(min(afterword_silence_seconds{job="afterword", input!="outcomes"}))
          or min by (subscription) (afterword_silence_seconds{job="afterword", input="outcomes"})
            > 23 * 3600 + scalar(min(afterword_silence_seconds{job="afterword", input="outcomes"}))
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: One subscription has been idle six hours longer than another, or 23 hours longer for outcomes.
          runbook: |
            Its activations are not being scored, or the activations that wait for its outcomes will become `no_outcome`.
            Check its publisher. If the publisher was decommissioned, remove the subscription from the inputs.
            A restart resets the idle time, and so resolves this alert without fixing the cause.

      - alert: AfterwordJudgeFailing
        expr: |
          sum(increase(afterword_judge_calls_total{job="afterword", result="failed"}[15m]))
            > 0.2 * sum(increase(afterword_judge_calls_total{job="afterword"}[15m]))
          or sum(increase(afterword_rows_total{job="afterword", stream="judge_errors"}[15m]))
            > 5 + 0.2 * sum(increase(afterword_rows_total{job="afterword", stream=~"judge_errors|verdicts"}[15m]))
        for: 20m
        labels: { severity: critical }
        annotations:
          summary: Over 20% of judge calls fail or return no score.
          runbook: |
            Run `afterword doctor`, which makes one call and prints the provider's response.
            The service reduces its request rate after a 429. If most calls still return 429, raise the account's rate limit.
            After fixing the cause, run `afterword redrive judge_errors`.

      # Covers traffic so low that the ratios in AfterwordJudgeFailing never exceed their thresholds for 20 minutes.
      - alert: AfterwordNoVerdicts
        expr: |
          sum(increase(afterword_rows_total{job="afterword", stream="judge_errors"}[2h])) > 0
          and sum(increase(afterword_rows_total{job="afterword", stream="verdicts"}[2h])) == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: The judge has returned errors and no verdicts for two hours.
          runbook: |
            Group the view `judge_errors` by `judge_error`, and run `afterword doctor`, which prints the provider's response.
            After fixing the cause, run `afterword redrive judge_errors`.

      - alert: AfterwordJudgeBehind
        expr: |
          sum(min_over_time(afterword_judge_queue{job="afterword"}[1h])) > 100
          and sum(delta(afterword_judge_queue{job="afterword"}[1h])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The judge's queue has exceeded 100 tasks for an hour, and is growing.
          runbook: |
            Aggregates count the queued rows as `pending`.
            Raise `AFTERWORD_JUDGE_CONCURRENCY` or the budget, or lower `AFTERWORD_JUDGE_SAMPLE_RATE`.

      - alert: AfterwordBudgetSpent
        expr: min(afterword_judge_budget_left_usd{job="afterword"}) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The judge's daily budget is exhausted, so judging is paused until midnight UTC.
          runbook: |
            Sampled rows are queued, and are charged to the next day's budget.
            Lower `AFTERWORD_JUDGE_SAMPLE_RATE`, or raise `AFTERWORD_JUDGE_DAILY_BUDGET_USD`.

      - alert: AfterwordNoOutcomeRising
        expr: |
          sum(increase(afterword_fates_total{job="afterword", fate="activation_unanswered"}[1h]))
            / sum(increase(afterword_fates_total{job="afterword", fate=~"activation_(un)?answered"}[1h]))
          > 0.15 + sum(increase(afterword_fates_total{job="afterword", fate="activation_unanswered"}[23h] offset 1h))
            / sum(increase(afterword_fates_total{job="afterword", fate=~"activation_(un)?answered"}[23h] offset 1h))
          and sum(increase(afterword_fates_total{job="afterword", fate="activation_unanswered"}[1h])) > 50
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: The fraction of activations that expire without an outcome is 15 percentage points above the previous day's.
          runbook: |
            Pass rates include only activations with an outcome, so their coverage has dropped.
            These activations ran `AFTERWORD_DEADLINE_S` ago. Group the view `no_outcome` by release and slice, and look for a gap
            in the outcomes since then. If orphaned outcomes also rose, the agent and the outcome publisher use different ids.

      - alert: AfterwordOrphansRising
        expr: |
          (
            sum(increase(afterword_rows_total{job="afterword", stream="orphaned_outcomes"}[1h]))
              / sum(increase(afterword_rows_total{job="afterword", stream=~"orphaned_outcomes|joined"}[1h]))
            > 0.1 + sum(increase(afterword_rows_total{job="afterword", stream="orphaned_outcomes"}[23h] offset 1h))
              / sum(increase(afterword_rows_total{job="afterword", stream=~"orphaned_outcomes|joined"}[23h] offset 1h))
            or sum(increase(afterword_rows_total{job="afterword", stream="orphaned_outcomes"}[1h]))
              > sum(increase(afterword_rows_total{job="afterword", stream="joined"}[1h]))
          )
          and sum(increase(afterword_rows_total{job="afterword", stream="orphaned_outcomes"}[1h])) > 20
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Most outcomes are orphaned, or the orphaned fraction is 10 percentage points above the previous day's.
          runbook: |
            Group the view `orphaned_outcomes` by `reason`. `duplicate` means that outcomes are published twice.
            `no_activation` means a wrong id, a missing trace or a deadline that is too short. It is expected just after
            the first deployment, for earlier activations. After fixing the cause, run `afterword redrive orphaned_outcomes`.

      - alert: AfterwordDeadLettersRising
        expr: |
          sum by (input) (increase(afterword_dead_letters_total{job="afterword"}[30m]))
            > 5 + 0.01 * sum by (input) (increase(afterword_messages_total{job="afterword"}[30m]))
          or sum by (input) (increase(afterword_dead_letters_total{job="afterword"}[6h]))
            > 2 + 0.5 * sum by (input) (increase(afterword_messages_total{job="afterword"}[6h]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 1% of an input's messages are invalid, or over 50% on a low-volume input.
          runbook: |
            Group the view `dead_letters` by `input`, `reason` and `detail`, which names the invalid field.
            Fix the publisher, and publish those messages again.

      # Pub/Sub exports this metric, so this rule works only in Cloud Monitoring.
      - alert: AfterwordBigQueryBehind
        expr: |
          max by (subscription_id) (
            pubsub_googleapis_com:subscription_oldest_unacked_message_age{subscription_id=~"afterword-.+-bigquery"}
          ) > 1800
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Rows have been waiting over 30 minutes to be written to BigQuery.
          runbook: |
            The rows remain until the subscription's retention period ends. Its page in the Google Cloud console shows the cause.
            After an upgrade, apply the Terraform module of the same version, which adds the new columns.

# Cloud Monitoring evaluates the rules, so they fire even if the whole GKE cluster is down.
locals {
  alert_rules = { for rule in yamldecode(file("${path.module}/alerts/rules.yaml")).groups[0].rules : rule.alert => rule }
}

resource "google_monitoring_alert_policy" "rule" {
  for_each = { for alert, rule in local.alert_rules : alert => rule if !contains(var.disabled_alerts, alert) }

  project               = local.project
  display_name          = "${each.key} (${var.name})"
  combiner              = "OR"
  severity              = upper(each.value.labels.severity)
  notification_channels = var.notification_channels[each.value.labels.severity]

  conditions {
    display_name = each.value.annotations.summary

    condition_prometheus_query_language {
      query = replace(
        replace(each.value.expr, "job=\"afterword\"", "namespace=\"${var.namespace}\", job=\"${var.name}\""),
        "subscription_id=~\"afterword-.+-bigquery\"",
        "subscription_id=~\"${var.name}-(${join("|", keys(local.schemas))})-bigquery\""
      )
      duration            = "${tonumber(trimsuffix(each.value.for, "m")) * 60}s"
      evaluation_interval = "60s"
      alert_rule          = each.key
      # The metrics don't exist until the service has run.
      disable_metric_validation = true
    }
  }

  documentation {
    mime_type = "text/markdown"
    content   = "${each.value.annotations.summary}\n\n${each.value.annotations.runbook}"
  }
}

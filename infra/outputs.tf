locals {
  subscriptions_by_setting = {
    for key, input in var.inputs : "AFTERWORD_${upper(input.input)}_SUBSCRIPTION" =>
    join("=", compact([input.release, google_pubsub_subscription.pull[key].name]))...
  }
}

output "helm_values" {
  description = "Values for the chart, in YAML."
  value = yamlencode({
    env = merge(
      { AFTERWORD_PROJECT = var.project, AFTERWORD_TOPIC_PREFIX = "${var.name}-" },
      { for variable, names in local.subscriptions_by_setting : variable => join(",", names) },
      local.use_vertex ? { AFTERWORD_JUDGE_PROVIDER = "vertex", AFTERWORD_JUDGE_REGION = var.vertex_region } : {},
    )
    judgeKey = {
      secretManager = local.use_vertex ? "" : "projects/${var.project}/secrets/${google_secret_manager_secret.judge_key[0].secret_id}/versions/latest"
    }
  })
}

output "input_topics" {
  description = "The topics that agents and business systems publish to, by key of `inputs`."
  value       = { for key in keys(var.inputs) : key => google_pubsub_subscription.pull[key].topic }
}

output "savepoints" {
  description = "The gs:// URL of the savepoint bucket."
  value       = "gs://${google_storage_bucket.savepoints.name}"
}

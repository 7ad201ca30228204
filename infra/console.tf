variable "console" {
  description = "Whether to create a subscription to each output topic for the console. The chart deploys the console."
  type        = bool
  default     = false
}

resource "google_pubsub_subscription" "console" {
  for_each = toset(var.console ? keys(local.schemas) : [])

  project                    = local.project
  name                       = "${var.name}-${each.key}-console"
  topic                      = google_pubsub_topic.this[each.key].id
  message_retention_duration = local.retention_duration
  ack_deadline_seconds       = 20

  expiration_policy {
    ttl = ""
  }
}

# The console has a separate service account, which can neither publish nor read the judge's API key.
resource "google_pubsub_subscription_iam_member" "console" {
  for_each = {
    for pair in setproduct(keys(google_pubsub_subscription.console), ["subscriber", "viewer"]) : join(" ", pair) => pair
  }

  project      = local.project
  subscription = google_pubsub_subscription.console[each.value[0]].name
  role         = "roles/pubsub.${each.value[1]}"
  member       = "${local.service_principal}-console"
}

locals {
  retention_duration   = "${var.retention_days * 86400}s"
  inputs_without_topic = { for key, input in var.inputs : key => input if input.topic == null }

  # The subscriptions that the service reads, and those that `afterword redrive` reads. Each maps a name suffix to
  # the caller's topic, or to null if this module creates the topic.
  service_subscriptions = merge({ for key, input in var.inputs : key => input.topic }, { redrive = null })
  redrive_subscriptions = { dead_letters = null, judge_errors = null, orphaned_outcomes = null }
}

# Topic retention lets an input subscription seek backwards, and lets a new subscription read earlier output.
resource "google_pubsub_topic" "this" {
  for_each = toset(concat(keys(local.inputs_without_topic), keys(local.schemas), ["redrive"]))

  project                    = local.project
  name                       = "${var.name}-${each.key}"
  message_retention_duration = local.retention_duration

  lifecycle {
    precondition {
      condition     = !(contains(keys(var.inputs), each.key) && contains(concat(keys(local.schemas), ["redrive"]), each.key))
      error_message = "The input key ${each.key} is the name of an output or of the redrive topic: choose another key."
    }
  }
}

# No dead-letter policy: each crash adds a delivery attempt to every leased message, so it would remove valid messages.
resource "google_pubsub_subscription" "pull" {
  for_each = merge(local.service_subscriptions, local.redrive_subscriptions)

  project                    = local.project
  name                       = "${var.name}-${each.key}"
  topic                      = each.value == null ? google_pubsub_topic.this[each.key].id : each.value.id
  message_retention_duration = local.retention_duration
  # After each start, the watermark is held for this duration. Leases are extended until the commit.
  ack_deadline_seconds = 20

  expiration_policy {
    ttl = ""
  }
}

# The viewer role lets the service read the ack deadline, and detect that a subscription's topic was deleted.
resource "google_pubsub_subscription_iam_member" "pods" {
  for_each = { for pair in setproduct(keys(local.service_subscriptions), ["subscriber", "viewer"]) : join(" ", pair) => pair }

  project      = local.project
  subscription = google_pubsub_subscription.pull[each.value[0]].name
  role         = "roles/pubsub.${each.value[1]}"
  member       = local.service_principal
}

resource "google_pubsub_topic_iam_member" "pods" {
  for_each = { for pair in setproduct(keys(local.schemas), ["publisher", "viewer"]) : join(" ", pair) => pair }

  project = local.project
  topic   = google_pubsub_topic.this[each.value[0]].name
  role    = "roles/pubsub.${each.value[1]}"
  member  = local.service_principal
}

resource "google_pubsub_topic_iam_member" "publishers" {
  for_each = merge([
    for key, input in local.inputs_without_topic : { for member in input.publishers : "${key} ${member}" => [key, member] }
  ]...)

  project = local.project
  topic   = google_pubsub_topic.this[each.value[0]].name
  role    = "roles/pubsub.publisher"
  member  = each.value[1]
}

# The provider is a mock: these tests evaluate every expression without calling a Google API.
mock_provider "google" {
  mock_data "google_project" {
    defaults = { number = "42" }
  }
}

variables {
  project               = "p"
  location              = "EU"
  notification_channels = { critical = ["pager"], warning = ["chat"] }
}

run "defaults" {
  assert {
    condition = alltrue([
      for subscription in concat(values(google_pubsub_subscription.pull), values(google_pubsub_subscription.bigquery)) :
      subscription.expiration_policy[0].ttl == "" && subscription.message_retention_duration == "604800s"
    ])
    error_message = "A subscription can expire, or its retention is not 7 days."
  }

  assert {
    condition     = alltrue([for topic in google_pubsub_topic.this : topic.message_retention_duration == "604800s"])
    error_message = "A topic's retention is not 7 days."
  }

  assert {
    condition     = keys(google_pubsub_subscription.bigquery) == keys(local.schemas) && length(local.schemas) > 0
    error_message = "An output stream has no BigQuery subscription."
  }

  assert {
    condition     = local.service_principal == "principal://iam.googleapis.com/projects/42/locations/global/workloadIdentityPools/p.svc.id.goog/subject/ns/afterword/sa/afterword"
    error_message = "The principal is not the chart's service account."
  }

  assert {
    condition     = alltrue([for table in google_bigquery_table.raw : length(table.clustering) > 0])
    error_message = "A table is not clustered."
  }

  assert {
    condition = yamldecode(output.helm_values) == {
      env = {
        AFTERWORD_PROJECT               = "p"
        AFTERWORD_TOPIC_PREFIX          = "afterword-"
        AFTERWORD_TRACES_SUBSCRIPTION   = "afterword-traces"
        AFTERWORD_OUTCOMES_SUBSCRIPTION = "afterword-outcomes"
      }
      judgeKey = { secretManager = "projects/p/secrets/afterword-judge-key/versions/latest" }
    }
    error_message = "helm_values differs from the expected values."
  }
}

run "custom_name_with_two_releases" {
  variables {
    name      = "billing-bot"
    namespace = "evals"
    inputs = {
      old = { input = "traces", release = "r41", topic = { id = "projects/agents/topics/traces" } }
      new = { input = "traces", release = "r42", publishers = ["serviceAccount:agent@p.iam.gserviceaccount.com"] }
    }
  }

  assert {
    condition     = yamldecode(output.helm_values).env.AFTERWORD_TRACES_SUBSCRIPTION == "r42=billing-bot-new,r41=billing-bot-old"
    error_message = "AFTERWORD_TRACES_SUBSCRIPTION does not give each subscription's release."
  }

  assert {
    condition     = output.input_topics.old == "projects/agents/topics/traces" && !can(google_pubsub_topic.this["old"])
    error_message = "An existing topic is not used."
  }

  assert {
    condition = alltrue([
      for policy in google_monitoring_alert_policy.rule :
      !can(regex("\"afterword", policy.conditions[0].condition_prometheus_query_language[0].query))
    ])
    error_message = "An alert query selects the default Helm release name instead of var.name."
  }
}

run "input_key_equal_to_output_name_is_rejected" {
  command = plan

  variables {
    inputs = { joined = { input = "traces" } }
  }

  expect_failures = [google_pubsub_topic.this]
}

run "topic_id_unknown_until_apply" {
  command = plan

  module {
    source = "./tests/caller_topics"
  }
}

run "turns_and_otlp_judged_on_vertex" {
  variables {
    vertex_region = "europe-west1"

    inputs = { chat = { input = "turns", release = "r1" }, spans = { input = "otlp" } }
  }

  assert {
    condition = yamldecode(output.helm_values).env == {
      AFTERWORD_PROJECT            = "p"
      AFTERWORD_TOPIC_PREFIX       = "afterword-"
      AFTERWORD_TURNS_SUBSCRIPTION = "r1=afterword-chat"
      AFTERWORD_OTLP_SUBSCRIPTION  = "afterword-spans"
      AFTERWORD_JUDGE_PROVIDER     = "vertex"
      AFTERWORD_JUDGE_REGION       = "europe-west1"
    }
    error_message = "helm_values differs from the expected values."
  }

  assert {
    condition = alltrue([
      google_project_iam_member.vertex[0].role == "roles/aiplatform.user",
      google_project_iam_member.vertex[0].member == local.service_principal,
      contains(keys(google_project_service.api), "aiplatform"),
    ])
    error_message = "The Vertex AI API is not enabled, or the service account lacks roles/aiplatform.user."
  }

  assert {
    condition     = length(google_secret_manager_secret.judge_key) == 0 && yamldecode(output.helm_values).judgeKey.secretManager == ""
    error_message = "A judge key secret is configured although Vertex AI needs none."
  }
}

run "alerts_by_severity_with_one_disabled" {
  variables {
    disabled_alerts = ["AfterwordNoActivations"]
  }

  assert {
    condition     = setsubtract(keys(local.alert_rules), keys(google_monitoring_alert_policy.rule)) == toset(var.disabled_alerts)
    error_message = "The alerts without a policy differ from var.disabled_alerts."
  }

  assert {
    condition = alltrue([
      for policy in google_monitoring_alert_policy.rule :
      one(policy.notification_channels) == { CRITICAL = "pager", WARNING = "chat" }[policy.severity]
    ])
    error_message = "An alert policy has the notification channels of the wrong severity."
  }
}

run "unknown_disabled_alert_is_rejected" {
  command = plan

  variables {
    disabled_alerts = ["NoActivations"]
  }

  expect_failures = [var.disabled_alerts]
}

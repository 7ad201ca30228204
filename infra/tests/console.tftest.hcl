mock_provider "google" {
  mock_data "google_project" {
    defaults = { number = "42" }
  }
}

variables {
  project               = "p"
  location              = "EU"
  notification_channels = { critical = [], warning = [] }
}

run "console_disabled" {
  command = plan

  assert {
    condition     = length(google_pubsub_subscription.console) == 0
    error_message = "Console subscriptions exist although var.console is false."
  }
}

run "console_enabled" {
  variables {
    console = true
  }

  assert {
    condition = alltrue([
      for stream in keys(local.schemas) : google_pubsub_subscription.console[stream].name == "afterword-${stream}-console"
    ])
    error_message = "The subscription names differ from those that the console reads."
  }

  assert {
    condition     = endswith(google_pubsub_subscription_iam_member.console["verdicts subscriber"].member, "/ns/afterword/sa/afterword-console")
    error_message = "The principal is not the console's service account."
  }
}

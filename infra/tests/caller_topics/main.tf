# A caller that creates its topics in the same configuration.
resource "google_pubsub_topic" "traces" {
  project = "p"
  name    = "traces"
}

# The mock provider generates ids during the plan. This resource's output stays unknown, as a real id does.
resource "terraform_data" "outcomes" {
  input = "projects/p/topics/outcomes"
}

module "afterword" {
  source                = "../.."
  project               = "p"
  location              = "EU"
  notification_channels = { critical = [], warning = [] }

  inputs = {
    traces   = { input = "traces", topic = google_pubsub_topic.traces }
    outcomes = { input = "outcomes", topic = { id = terraform_data.outcomes.output } }
  }
}

variable "project" {
  description = "The id of the Google Cloud project, which also contains the GKE cluster."
  type        = string
}

variable "location" {
  description = "The location of the BigQuery dataset and the savepoint bucket, such as europe-west1 or US."
  type        = string
}

variable "name" {
  description = "The Helm release's name. It prefixes every resource name, so that each agent can have a separate deployment."
  type        = string
  default     = "afterword"

  validation {
    condition     = can(regex("^[a-z][a-z0-9-]{0,19}[a-z0-9]$", var.name))
    error_message = "The name must be 2 to 21 lowercase letters, digits and hyphens, start with a letter, and not end with a hyphen."
  }
}

variable "namespace" {
  description = "The Kubernetes namespace of the Helm release."
  type        = string
  default     = "afterword"
}

variable "inputs" {
  description = <<-TEXT
    The subscriptions to read, each named <name>-<key>. `input` is the message format. `release` is the default
    for messages that name no release. `topic` is an existing topic, as a google_pubsub_topic or
    { id = "<full name>" }; without it, a topic is created. `publishers` are the IAM members that may publish to
    the created topic.
  TEXT
  type = map(object({
    input   = string
    release = optional(string)
    # An object, so that the plan can detect that a topic is set while its id is still unknown.
    topic      = optional(object({ id = string }))
    publishers = optional(set(string), [])
  }))
  default = {
    traces   = { input = "traces" }
    outcomes = { input = "outcomes" }
  }

  validation {
    condition     = alltrue([for entry in var.inputs : contains(["traces", "turns", "otlp", "outcomes"], entry.input)])
    error_message = "Each `input` must be traces, turns, otlp or outcomes."
  }

  validation {
    condition     = anytrue([for entry in var.inputs : entry.input != "outcomes"])
    error_message = "At least one `input` must be traces, turns or otlp."
  }

  validation {
    condition     = alltrue([for entry in var.inputs : entry.topic == null || length(entry.publishers) == 0])
    error_message = "`publishers` applies only to a topic that this module creates: remove `publishers` or `topic`."
  }
}

variable "vertex_region" {
  description = "If set, the judge calls Claude on Vertex AI in this region, such as europe-west1, and needs no API key."
  type        = string
  default     = null

  validation {
    condition     = var.vertex_region == null || can(regex("^[a-z0-9-]+$", var.vertex_region))
    error_message = "`vertex_region` must be a region such as europe-west1, or global."
  }
}

variable "retention_days" {
  description = "The days for which topics and subscriptions retain messages. It bounds the recoverable outage and the age of a re-driven message."
  type        = number
  default     = 7

  validation {
    condition     = contains(range(1, 32), var.retention_days)
    error_message = "`retention_days` must be an integer from 1 to 31, which is Pub/Sub's limit."
  }
}

variable "notification_channels" {
  description = "The full names of the Cloud Monitoring notification channels for each severity. An empty list sends no notifications."
  type        = object({ critical = list(string), warning = list(string) })
}

variable "disabled_alerts" {
  description = "The alerts for which no policy is created, such as AfterwordNoActivations for an agent that is idle at night."
  type        = set(string)
  default     = []

  validation {
    condition     = length(setsubtract(var.disabled_alerts, keys(local.alert_rules))) == 0
    error_message = "`disabled_alerts` may contain only ${join(", ", keys(local.alert_rules))}."
  }
}

variable "trace_url" {
  description = "The URL prefix to which the view bad_scores appends a trace id. Defaults to Cloud Trace."
  type        = string
  default     = null

  validation {
    condition     = var.trace_url == null || can(regex("^https?://[^\\s'\\\\]+$", var.trace_url))
    error_message = "`trace_url` must be an HTTP or HTTPS URL without spaces, quotes or backslashes."
  }
}

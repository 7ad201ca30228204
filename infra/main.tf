terraform {
  required_version = ">= 1.9"

  required_providers {
    google = {
      source  = "hashicorp/google"
      version = "~> 7.0"
    }
  }
}

resource "google_project_service" "api" {
  for_each = toset(["bigquery", "monitoring", "pubsub", "storage", local.use_vertex ? "aiplatform" : "secretmanager"])

  project            = var.project
  service            = "${each.key}.googleapis.com"
  disable_on_destroy = false
}

data "google_project" "this" {
  project_id = var.project
}

locals {
  # Derived from google_project_service, so that every resource that uses it waits until the APIs are enabled.
  project = one(distinct([for api in google_project_service.api : api.project]))

  # The chart's Kubernetes service account. Roles are granted to it directly, without a Google service account or key.
  service_principal = join("/", [
    "principal://iam.googleapis.com/projects/${data.google_project.this.number}",
    "locations/global/workloadIdentityPools/${var.project}.svc.id.goog",
    "subject/ns/${var.namespace}/sa/${var.name}",
  ])

  use_vertex = var.vertex_region != null

  # The BigQuery schema of each output stream, by stream name.
  schemas = {
    for file in fileset("${path.module}/bigquery/tables", "*.json") :
    trimsuffix(file, ".json") => file("${path.module}/bigquery/tables/${file}")
  }
}

# The secret version that holds the API key is added manually, so that the key is never in Terraform's state.
resource "google_secret_manager_secret" "judge_key" {
  count = local.use_vertex ? 0 : 1

  project   = local.project
  secret_id = "${var.name}-judge-key"

  replication {
    auto {}
  }
}

resource "google_secret_manager_secret_iam_member" "pods" {
  count = local.use_vertex ? 0 : 1

  project   = local.project
  secret_id = google_secret_manager_secret.judge_key[0].secret_id
  role      = "roles/secretmanager.secretAccessor"
  member    = local.service_principal
}

resource "google_project_iam_member" "vertex" {
  count = local.use_vertex ? 1 : 0

  project = local.project
  role    = "roles/aiplatform.user"
  member  = local.service_principal
}

resource "google_storage_bucket" "savepoints" {
  project                     = local.project
  name                        = "${var.project}-${var.name}-savepoints"
  location                    = var.location
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"
}

# The pods can create and read savepoints, but can neither overwrite nor delete them.
resource "google_storage_bucket_iam_member" "pods" {
  for_each = toset(["objectCreator", "objectViewer"])

  bucket = google_storage_bucket.savepoints.name
  role   = "roles/storage.${each.key}"
  member = local.service_principal
}

locals {
  dataset         = google_bigquery_dataset.this.dataset_id
  views_directory = "${path.module}/bigquery/views"
  view_vars = {
    dataset   = "${var.project}.${local.dataset}"
    trace_url = coalesce(var.trace_url, "https://console.cloud.google.com/traces/list?project=${var.project}&tid=")
  }
  column_names = { for stream, schema in local.schemas : stream => jsondecode(schema)[*].name }
}

resource "google_bigquery_dataset" "this" {
  project    = local.project
  dataset_id = replace(var.name, "-", "_")
  location   = var.location
}

resource "google_bigquery_table" "raw" {
  for_each = local.schemas

  project     = local.project
  dataset_id  = local.dataset
  table_id    = "${each.key}_raw"
  description = "Every delivered row, including duplicates. Query the view ${each.key} for deduplicated rows."
  schema      = each.value
  clustering = [
    for column in ["release", "slice", "reason", "trace_id"] : column if contains(local.column_names[each.key], column)
  ]

  # One partition for each day of event time, from 2020 to 2046. Duplicates of a row have the same event time,
  # so a filter on a view is pushed down to the partitions.
  range_partitioning {
    field = "event_time_ms"

    range {
      start    = 1577836800000
      end      = 2429913600000
      interval = 86400000
    }
  }
}

resource "google_bigquery_table" "view" {
  for_each = local.schemas

  project             = local.project
  dataset_id          = local.dataset
  table_id            = each.key
  deletion_protection = false

  view {
    use_legacy_sql = false
    query = templatefile(
      "${local.views_directory}/${fileexists("${local.views_directory}/${each.key}.sql") ? each.key : "distinct"}.sql",
      merge(local.view_vars, { stream = each.key })
    )
  }

  depends_on = [google_bigquery_table.raw]
}

resource "google_bigquery_table" "bad_scores" {
  project             = local.project
  dataset_id          = local.dataset
  table_id            = "bad_scores"
  deletion_protection = false

  view {
    use_legacy_sql = false
    query          = templatefile("${local.views_directory}/bad_scores.sql", local.view_vars)
  }

  depends_on = [google_bigquery_table.view]
}

resource "google_bigquery_table_iam_member" "pubsub" {
  for_each = local.schemas

  project    = local.project
  dataset_id = local.dataset
  table_id   = google_bigquery_table.raw[each.key].table_id
  role       = "roles/bigquery.dataEditor"
  member     = "serviceAccount:service-${data.google_project.this.number}@gcp-sa-pubsub.iam.gserviceaccount.com"

  # The Pub/Sub service agent is guaranteed to exist only once the project has a topic.
  depends_on = [google_pubsub_topic.this]
}

# Unknown fields are not dropped. A row that does not match the schema stays in the backlog, which raises an alert.
resource "google_pubsub_subscription" "bigquery" {
  for_each = local.schemas

  project                    = local.project
  name                       = "${var.name}-${each.key}-bigquery"
  topic                      = google_pubsub_topic.this[each.key].id
  message_retention_duration = local.retention_duration

  bigquery_config {
    table            = "${var.project}.${local.dataset}.${google_bigquery_table.raw[each.key].table_id}"
    use_table_schema = true
    write_metadata   = contains(local.column_names[each.key], "subscription_name")
  }

  expiration_policy {
    ttl = ""
  }

  depends_on = [google_bigquery_table_iam_member.pubsub]
}

# The image that you built from the Dockerfile, with its tag or digest. Required.
image: ""

# Settings, as plain environment variables: see docs/settings.md. Terraform's output `helm_values` sets the
# project and the subscriptions. Set OTEL_* variables here too.
env:
  AFTERWORD_JUDGE_SAMPLE_RATE: 1.0
  AFTERWORD_JUDGE_SAMPLE_RATES: ""
  AFTERWORD_JUDGE_DAILY_BUDGET_USD: 10

# File names and their contents, mounted in /etc/afterword. AFTERWORD_CONFIG is set to afterword.toml, if present.
# On the command line, escape the dot: --set-file 'files.afterword\.toml=afterword.toml'
files: {}

# The judge's API key is mounted as a file, from one of these two sources. Vertex AI needs no key.
judgeKey:
  # projects/PROJECT/secrets/NAME/versions/latest, through GKE's Secret Manager add-on.
  secretManager: ""
  # A Kubernetes Secret with the entry `api-key`.
  secretName: ""

# The number of pods, from 1 to 16. To change it on a deployment that has state, see docs/deploying.md#backups-and-rescaling.
replicas: 1

# If true, the pods run `sleep` instead of the service, so that you can save and restore their state.
paused: false

state:
  # Twice the size of the waiting activations and their transcripts (docs/performance.md#sizing), to allow for compactions.
  size: 20Gi
  # Every commit waits for a disk sync. An empty value selects the cluster's default class.
  storageClass: premium-rwo
  # The state directory on each volume. Set a new name to restore a savepoint without overwriting the existing state.
  directory: state

# One pod uses about one core at most. docs/performance.md has the measurements.
resources:
  requests: { cpu: 500m, memory: 1Gi }
  limits: { memory: 1Gi }

# See docs/deploying.md#the-console. It needs `console = true` in Terraform.
console:
  # A Kubernetes Secret with the entry `token`. Setting it deploys the console and the nightly `afterword harvest` job.
  tokenSecret: ""
  # `afterword erase` needs free space of twice the database's size.
  size: 20Gi
  # The cron schedule of `afterword harvest`, in UTC.
  harvestSchedule: "0 3 * * *"
  resources:
    requests: { cpu: 250m, memory: 2Gi }
    limits: { memory: 2Gi }

podMonitoring: true
clusterDomain: cluster.local
podAnnotations: {}
nodeSelector: {}
tolerations: []

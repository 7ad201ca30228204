apiVersion: v2
name: afterword
description: Continuous evaluation for AI agents, on GKE
version: 0.2.0
appVersion: 0.2.0
# A pod reads its index from the label apps.kubernetes.io/pod-index.
kubeVersion: ">=1.28.0-0"

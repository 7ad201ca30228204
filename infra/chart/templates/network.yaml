apiVersion: v1
kind: Service
metadata: {{- include "afterword.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # Peers must resolve each other's addresses before they are ready.
  publishNotReadyAddresses: true
  selector: {{- include "afterword.labels" . | nindent 4 }}
  ports:
    - { name: http, port: 9464, targetPort: http }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "afterword.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "afterword.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # The cluster port accepts pickled data, so any client that can connect to it can execute code.
    - ports: [{ port: 2101, protocol: TCP }]
      from:
        - podSelector:
            matchLabels: {{- include "afterword.labels" . | nindent 14 }}
    # Metrics and probes: read-only, and without user content.
    - ports: [{ port: 9464, protocol: TCP }]

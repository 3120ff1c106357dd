# All traffic is denied, except what these policies allow.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: names-only
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
      ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray
spec:
  podSelector: &ray
    matchLabels: {app: graphsage}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: *ray
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
  egress:
    - to:
        - podSelector: *ray
    - to:
        - podSelector:
            matchLabels: {app: neo4j}
      ports:
        - port: 7687
    - ports:  # S3. Add a `to` with your storage's addresses.
        - port: 443
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: neo4j
spec:
  podSelector:
    matchLabels: {app: neo4j}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: graphsage}
        - podSelector:
            matchLabels: {app: graphsage-serve}
        - namespaceSelector:
            matchLabels: {graphsage-neo4j-client: "true"}
      ports:
        - port: 7687
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: weekly
spec:
  podSelector:
    matchLabels: {app: graphsage-weekly}
  policyTypes: [Egress]
  egress:
    - ports:  # the Kubernetes API server
        - port: 443
        - port: 6443

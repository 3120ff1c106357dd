# The HTTP API. It automatically loads each week's models from the shared storage.
apiVersion: v1
kind: Service
metadata:
  name: serve
spec:
  selector: {app: graphsage-serve}
  ports:
    - {name: http, port: 8080}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serve
spec:
  replicas: 2
  selector:
    matchLabels: {app: graphsage-serve}
  template:
    metadata:
      labels: {app: graphsage-serve}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: serve
          image: graphsage-dist
          command:
            - graphsage-dist
            - serve
            - serve.host=0.0.0.0
            - workspace=/workspace/graphsage
            - storage=s3://graphsage/production
            - neo4j.uri=bolt://neo4j:7687
            - neo4j.password_file=/secrets/neo4j/password
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          envFrom:
            - secretRef: {name: storage}
          env:
            - name: GRAPHSAGE_TOKEN
              valueFrom:
                secretKeyRef: {name: serve, key: token}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {cpu: 2, memory: 16Gi}
          volumeMounts:
            - {name: workspace, mountPath: /workspace}
            - {name: neo4j, mountPath: /secrets/neo4j, readOnly: true}
      volumes:
        - name: workspace
          emptyDir: {}
        - name: neo4j
          secret: {secretName: neo4j}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: serve
spec:
  podSelector:
    matchLabels: {app: graphsage-serve}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {graphsage-client: "true"}
      ports:
        - port: 8080
  egress:
    - to:
        - podSelector:
            matchLabels: {app: neo4j}
      ports:
        - port: 7687
    - ports:  # S3. Add a `to` with your storage's addresses.
        - port: 443

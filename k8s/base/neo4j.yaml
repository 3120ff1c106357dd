apiVersion: v1
kind: Service
metadata:
  name: neo4j
spec:
  clusterIP: None
  selector: {app: neo4j}
  ports:
    - {name: bolt, port: 7687}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: neo4j
spec:
  serviceName: neo4j
  selector:
    matchLabels: {app: neo4j}
  template:
    metadata:
      labels: {app: neo4j}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # the image interprets every NEO4J_ environment variable as a setting
      terminationGracePeriodSeconds: 600
      securityContext:
        runAsNonRoot: true
        runAsUser: 7474
        runAsGroup: 7474
        fsGroup: 7474
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: neo4j
          image: neo4j:5.26-community
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: neo4j, key: password}
            - {name: NEO4J_AUTH, value: neo4j/$(PASSWORD)}
            - {name: NEO4J_dbms_usage__report_enabled, value: "false"}
            - {name: NEO4J_client_allow__telemetry, value: "false"}
            - {name: NEO4J_server_http_enabled, value: "false"}
            - {name: NEO4J_server_memory_heap_initial__size, value: 4g}
            - {name: NEO4J_server_memory_heap_max__size, value: 4g}
            - {name: NEO4J_server_memory_pagecache_size, value: 8g}
            # Without this buffer size, building an index of 10M vectors takes hours.
            - {name: NEO4J_internal_dbms_index_vector_population__ram__buffer__size, value: "32"}
          ports:
            - {name: bolt, containerPort: 7687}
          readinessProbe:
            tcpSocket: {port: bolt}
          resources:
            limits: {cpu: 4, memory: 16Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}

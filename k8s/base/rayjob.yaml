# The template RayJob, of which weekly.yaml runs a copy. Its resources are sized for 10M nodes and 100M payments.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: graphsage-template
spec:
  suspend: true
  entrypoint: >-
    graphsage-dist refresh data.path=/payments/week.parquet workspace=/workspace/graphsage storage=s3://graphsage/production
    neo4j.uri=bolt://neo4j:7687 neo4j.password_file=/secrets/neo4j/password
    cluster.trainers=2 cluster.partitions=2 cluster.threads=4 cluster.device=cuda train.precision=bfloat16
    cluster.wait_seconds=900
  backoffLimit: 2  # each retry gets a new Ray cluster, and resumes from the shared storage
  activeDeadlineSeconds: 86400
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    metadata: &labels
      labels: {app: graphsage}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &user
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: graphsage-dist
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {cpu: 1, memory: 1Gi}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}  # KubeRay exposes the dashboard on the pod's network
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}  # reserves the head's cores for the stages other than training
      template:
        metadata: *labels
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          containers:
            - name: head
              image: graphsage-dist
              securityContext: *unprivileged
              envFrom: &storage
                - secretRef: {name: storage}
              resources:
                limits: {cpu: 8, memory: 24Gi}
              volumeMounts:
                - &shm {name: shm, mountPath: /dev/shm}
                - {name: workspace, mountPath: /workspace}
                - {name: payments, mountPath: /payments, readOnly: true}
                - {name: neo4j, mountPath: /secrets/neo4j, readOnly: true}
          volumes:
            - &memory
              name: shm
              emptyDir: {medium: Memory, sizeLimit: 8Gi}
            - name: workspace  # ephemeral, because its copies and caches would otherwise grow every week
              ephemeral:
                volumeClaimTemplate:
                  spec:
                    accessModes: [ReadWriteOnce]
                    resources:
                      requests: {storage: 100Gi}
            - name: payments
              persistentVolumeClaim: {claimName: payments, readOnly: true}
            - name: neo4j
              secret: {secretName: neo4j, defaultMode: 288}  # 0440
    workerGroupSpecs:
      - groupName: samplers
        replicas: 2
        rayStartParams:
          resources: '"{\"sampler\": 1}"'
        template:
          metadata: *labels
          spec:
            automountServiceAccountToken: false
            securityContext: *user
            containers:
              - name: sampler
                image: graphsage-dist
                securityContext: *unprivileged
                envFrom: *storage
                resources:
                  limits: {cpu: 2, memory: 16Gi}
                volumeMounts: [*shm]
            volumes: [*memory]
      - groupName: trainers
        replicas: 2
        rayStartParams:
          resources: '"{\"trainer\": 1}"'
        template:
          metadata: *labels
          spec:
            automountServiceAccountToken: false
            securityContext: *user
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: trainer
                image: graphsage-dist
                securityContext: *unprivileged
                envFrom: *storage
                resources:
                  limits: {cpu: 4, memory: 24Gi, nvidia.com/gpu: 1}
                volumeMounts: [*shm]
            volumes: [*memory]

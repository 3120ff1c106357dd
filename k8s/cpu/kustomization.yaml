# This overlay runs the base job with its trainers on CPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - target: {kind: RayJob}
    patch: |
      - op: replace
        path: /spec/entrypoint
        value: >-
          graphsage-dist run data.path=/payments/week.parquet workspace=/workspace/graphsage storage=s3://graphsage/production
          neo4j.uri=bolt://neo4j:7687 neo4j.password_file=/secrets/neo4j/password
          cluster.trainers=2 cluster.partitions=2 cluster.threads=4 cluster.device=cpu
          cluster.wait_seconds=900
      - op: remove
        path: /spec/rayClusterSpec/workerGroupSpecs/1/template/spec/containers/0/resources/limits/nvidia.com~1gpu
      - op: remove
        path: /spec/rayClusterSpec/workerGroupSpecs/1/template/spec/tolerations

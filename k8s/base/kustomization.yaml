# docs/clusters.md lists the secrets, the volume and the settings that you supply.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: graphsage
resources:
  - namespace.yaml
  - neo4j.yaml
  - rayjob.yaml
  - weekly.yaml
  - network.yaml
  - serve.yaml
images:
  - name: graphsage-dist
    newTag: 0.1.0

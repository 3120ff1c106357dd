# Each week, this CronJob copies the template RayJob from the cluster, so the copy includes all overlays' changes.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: graphsage-weekly
spec:
  schedule: 0 2 * * 1
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 1800
      template:
        metadata:
          labels: {app: graphsage-weekly}
        spec:
          restartPolicy: Never
          serviceAccountName: graphsage-weekly
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: kubectl
              image: alpine/kubectl:1.34.1
              command:
                - sh
                - -ec
                - |
                  job=$(kubectl get rayjob graphsage-template --output=json)
                  kubectl delete rayjob graphsage --ignore-not-found
                  printf %s "$job" | kubectl patch --local --filename=- --output=json --type=json --patch='[
                    {"op": "replace", "path": "/metadata", "value": {"name": "graphsage"}},
                    {"op": "replace", "path": "/spec/suspend", "value": false}]' | kubectl create --filename=-
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              resources:
                limits: {cpu: 500m, memory: 256Mi}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: graphsage-weekly
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: graphsage-weekly
rules:
  - {apiGroups: [ray.io], resources: [rayjobs], resourceNames: [graphsage-template], verbs: [get]}
  - {apiGroups: [ray.io], resources: [rayjobs], resourceNames: [graphsage], verbs: [get, list, watch, delete]}
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: graphsage-weekly
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: graphsage-weekly}
subjects:
  - {kind: ServiceAccount, name: graphsage-weekly}

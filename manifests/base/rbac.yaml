# An identity for `melaflow submit`, `schedule` and `doctor`, such as CI's. Steps run as KFP's own
# service account and never call Kubernetes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: melaflow
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: melaflow
rules:
  # submit and schedule. Only a multi-user KFP checks these.
  - apiGroups: [pipelines.kubeflow.org]
    resources: [pipelines, experiments, runs]
    verbs: [create, get, list]
  - apiGroups: [pipelines.kubeflow.org]
    resources: [jobs]
    verbs: [create, list, delete]
  # doctor
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [melaflow, kfp-launcher, pipeline-install-config]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [melaflow-minio]
    verbs: [get]
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [ml-pipeline-ui, ml-pipeline-ui-artifact]
    verbs: [get]
  - apiGroups: [authorization.k8s.io]
    resources: [localsubjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: melaflow
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: melaflow}
subjects:
  - {kind: ServiceAccount, name: melaflow}
---
# These two are cluster-scoped. Each overlay replaces NAMESPACE with its own, so that applying or
# deleting one profile's manifests leaves another's intact.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: melaflow-list-nodes:NAMESPACE
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: melaflow-list-nodes:NAMESPACE
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: melaflow-list-nodes:NAMESPACE
subjects:
  - {kind: ServiceAccount, name: melaflow}

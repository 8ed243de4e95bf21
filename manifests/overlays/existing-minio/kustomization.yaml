# A MinIO that you already have, with a bucket called melaflow. Put its address in endpoint.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kubeflow
resources: [../../base]
patches:
  - path: endpoint.yaml
# Adds the namespace to the names of the cluster-scoped objects.
replacements:
  - source: {kind: ServiceAccount, name: melaflow, fieldPath: metadata.namespace}
    targets:
      - select: {kind: ClusterRole}
        fieldPaths: [metadata.name]
        options: {delimiter: ":", index: 1}
      - select: {kind: ClusterRoleBinding}
        fieldPaths: [metadata.name, roleRef.name]
        options: {delimiter: ":", index: 1}

# Multi-user Kubeflow, with a MinIO in your profile's namespace. Put that namespace below.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kubeflow-user-example-com
resources: [../../base]
components: [../../components/minio]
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

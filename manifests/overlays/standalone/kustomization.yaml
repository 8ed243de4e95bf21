# Standalone KFP, with a MinIO of its own beside it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kubeflow
resources: [../../base]
components: [../../components/minio]

# A single MinIO for one namespace. It needs the Secrets melaflow-minio-root and melaflow-minio.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - server.yaml
  - bucket.yaml
configMapGenerator:
  - name: melaflow-minio-bucket
    files: [make-bucket.sh]
# Silo is the maintained fork of MinIO, whose own images are no longer published. It has mc and sh.
images:
  - name: minio
    newName: docker.io/pgsty/silo
    newTag: RELEASE.2026-10-26T00-00-00Z
    digest: sha256:7bb2aff6b89efe1cb1303c10fc21d579447434ed06649ac9ec05a5e2dbf30ad7

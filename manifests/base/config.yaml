# The environment of every step. The keys to MinIO are in the Secret melaflow-minio.
apiVersion: v1
kind: ConfigMap
metadata:
  name: melaflow
data:
  MINIO_ENDPOINT: http://melaflow-minio:9000
  MELAFLOW_CACHE: s3://melaflow/cache
---
# How KFP reaches the bucket melaflow, which melaflow's runs name as their pipeline root. KFP rejects
# `overrides` without a `default`, so this one states what KFP does without any provider: other
# buckets are AWS's, with the pod's own credentials.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kfp-launcher
data:
  providers: |
    s3:
      default:
        forcePathStyle: false
        credentials: {fromEnv: true}
      overrides:
        - bucketName: melaflow
          endpoint: http://melaflow-minio:9000
          disableSSL: true
          region: us-east-1
          forcePathStyle: true
          credentials:
            fromEnv: false
            secretRef:
              secretName: melaflow-minio
              accessKeyKey: MINIO_ACCESS_KEY
              secretKeyKey: MINIO_SECRET_KEY

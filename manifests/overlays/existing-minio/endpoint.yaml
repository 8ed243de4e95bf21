apiVersion: v1
kind: ConfigMap
metadata:
  name: melaflow
data:
  MINIO_ENDPOINT: https://minio.example.com
---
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
          endpoint: https://minio.example.com
          disableSSL: false
          region: us-east-1
          forcePathStyle: true
          credentials:
            fromEnv: false
            secretRef:
              secretName: melaflow-minio
              accessKeyKey: MINIO_ACCESS_KEY
              secretKeyKey: MINIO_SECRET_KEY

# A MinIO for this machine alone, with the bucket melaflow:
#
#     export MINIO_ENDPOINT=http://127.0.0.1:9000 MINIO_ACCESS_KEY=melaflow
#     export MINIO_SECRET_KEY=$(openssl rand -hex 24)
#     docker compose -f docker/compose.yaml up --wait
name: melaflow
services:
  minio:
    image: docker.io/pgsty/silo:RELEASE.2026-10-26T00-00-00Z@sha256:7bb2aff6b89efe1cb1303c10fc21d579447434ed06649ac9ec05a5e2dbf30ad7
    # MinIO treats a top-level directory as a bucket.
    entrypoint: [sh, -c, mkdir -p /data/melaflow && exec silo server /data]
    environment:
      MINIO_ROOT_USER: ${MINIO_ACCESS_KEY:?choose a user name}
      MINIO_ROOT_PASSWORD: ${MINIO_SECRET_KEY:?choose a password of 8 characters or more}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["data:/data"]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 5s
volumes:
  data:

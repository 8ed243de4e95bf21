#!/bin/sh
# Makes the bucket, and a user who can reach nothing else. Safe to run again.
set -eu

printf '%s\n' "$MINIO_ROOT_USER" "$MINIO_ROOT_PASSWORD" | mc alias set server "$MINIO_ENDPOINT"
mc mb --ignore-existing server/melaflow
mc admin policy create server melaflow /dev/stdin <<'POLICY'
{
  "Version": "2012-10-17",
  "Statement": [
    {
      "Effect": "Allow",
      "Action": ["s3:GetBucketLocation", "s3:ListBucket", "s3:ListBucketMultipartUploads"],
      "Resource": ["arn:aws:s3:::melaflow"]
    },
    {
      "Effect": "Allow",
      "Action": [
        "s3:GetObject", "s3:PutObject", "s3:DeleteObject",
        "s3:AbortMultipartUpload", "s3:ListMultipartUploadParts"
      ],
      "Resource": ["arn:aws:s3:::melaflow/*"]
    }
  ]
}
POLICY
printf '%s\n' "$MINIO_ACCESS_KEY" "$MINIO_SECRET_KEY" | mc admin user add server
mc admin policy attach server melaflow --user "$MINIO_ACCESS_KEY"

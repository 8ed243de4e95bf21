apiVersion: apps/v1
kind: Deployment
metadata:
  name: melaflow-serve
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: melaflow-serve}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: melaflow-serve
        # The added MinIO has no Istio sidecar either.
        sidecar.istio.io/inject: "false"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: serve
          image: melaflow
          command: [melaflow, serve, --host, 0.0.0.0, --port, "8000"]
          env:
            - {name: MELAFLOW_STORE, value: "s3://melaflow/store"}
            - name: MELAFLOW_SERVE_TOKEN
              valueFrom: {secretKeyRef: {name: melaflow-serve, key: MELAFLOW_SERVE_TOKEN}}
            - name: MINIO_ENDPOINT
              valueFrom: {configMapKeyRef: {name: melaflow, key: MINIO_ENDPOINT}}
            - name: MINIO_ACCESS_KEY
              valueFrom: {secretKeyRef: {name: melaflow-minio, key: MINIO_ACCESS_KEY}}
            - name: MINIO_SECRET_KEY
              valueFrom: {secretKeyRef: {name: melaflow-minio, key: MINIO_SECRET_KEY}}
          ports:
            - {name: http, containerPort: 8000}
          # The port opens once the model has loaded.
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 30
            timeoutSeconds: 10
          # A terminating pod still gets requests until the Service's endpoints are updated.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: melaflow-serve
spec:
  type: ClusterIP
  selector: {app.kubernetes.io/name: melaflow-serve}
  ports:
    - {name: http, port: 8000, targetPort: http}

apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: melaflow-minio
spec:
  serviceName: melaflow-minio
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: melaflow-minio}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: melaflow-minio
        # KFP's pods have no Istio sidecar, so a sidecar here would turn them away.
        sidecar.istio.io/inject: "false"
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: minio
          image: minio
          args: [server, /volume/data]
          env:
            - {name: HOME, value: /tmp}
            - {name: MINIO_BROWSER, value: "off"}
            - {name: MINIO_UPDATE, value: "off"}
            # Key by key, so that a missing one stops the pod and MinIO's default password is never used.
            - name: MINIO_ROOT_USER
              valueFrom: {secretKeyRef: {name: melaflow-minio-root, key: MINIO_ROOT_USER}}
            - name: MINIO_ROOT_PASSWORD
              valueFrom: {secretKeyRef: {name: melaflow-minio-root, key: MINIO_ROOT_PASSWORD}}
          ports:
            - {name: s3, containerPort: 9000}
          startupProbe:
            httpGet: {path: /minio/health/live, port: s3}
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /minio/health/live, port: s3}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /minio/health/cluster, port: s3}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /volume}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: melaflow-minio
spec:
  type: ClusterIP
  selector: {app.kubernetes.io/name: melaflow-minio}
  ports:
    - {name: http-s3, port: 9000, targetPort: s3}
---
# Only pods of this namespace may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: melaflow-minio
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: melaflow-minio}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
      ports:
        - port: 9000

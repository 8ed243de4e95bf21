apiVersion: batch/v1
kind: Job
metadata:
  name: melaflow-minio-bucket
spec:
  # It fails, and is started again, until the server answers.
  backoffLimit: 20
  # A Job can't be changed, so it goes away and the next `kubectl apply` makes it afresh.
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      labels: {sidecar.istio.io/inject: "false"}
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mc
          image: minio
          command: [sh, /script/make-bucket.sh]
          env:
            - {name: MC_CONFIG_DIR, value: /tmp/mc}
          envFrom:
            - configMapRef: {name: melaflow}
            - secretRef: {name: melaflow-minio-root}
            - secretRef: {name: melaflow-minio}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: script, mountPath: /script}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: script, configMap: {name: melaflow-minio-bucket}}
        - {name: tmp, emptyDir: {}}

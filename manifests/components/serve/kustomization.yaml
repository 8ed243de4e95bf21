# The champion behind the Open Inference Protocol. It needs the Secrets melaflow-minio and
# melaflow-serve, and an overlay that sets the image `melaflow`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [server.yaml]

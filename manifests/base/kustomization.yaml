# What the pipeline needs in the namespace where its runs go. Apply an overlay, not this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - config.yaml
  - rbac.yaml

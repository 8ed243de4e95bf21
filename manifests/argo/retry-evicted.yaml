# A merge patch of Argo's workflow-controller-configmap, for every pipeline of the installation.
# KFP's own policy retries only a pod that is lost. This one also retries a pod that was stopped by
# a signal, as in an eviction, a drain or a preemption. It doesn't retry a step that failed by itself
# or ran out of memory. The other values are KFP's.
data:
  workflowDefaults: |
    spec:
      ttlStrategy: {secondsAfterCompletion: 3600, secondsAfterSuccess: 3600, secondsAfterFailure: 3600}
      templateDefaults:
        retryStrategy:
          limit: "2"
          retryPolicy: Always
          expression: >-
            lastRetry.status == "Error"
            || (lastRetry.exitCode in ["137", "143"] && !(lastRetry.message contains "OOMKilled"))

# Trains on two pods under Kubeflow's legacy Training Operator v1 (release 1.9), which sets TF_CONFIG:
#
#     kubectl apply -f examples/tfjob.yaml
#
# It needs an image with streamtrain installed, and a ReadWriteMany volume that holds the episodes.
# It does not work with Kubeflow Trainer v2, and has never been run on a cluster. See docs/scaling.md.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: reach
spec:
  tfReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: OnFailure # if one worker fails, all exit and restart with --resume
      template:
        metadata:
          labels: {streamtrain-job: reach}
          annotations: {sidecar.istio.io/inject: "false"} # a TFJob does not work with Istio's sidecar
        spec:
          terminationGracePeriodSeconds: 120 # time to save a checkpoint
          containers:
            - name: tensorflow # the operator requires this name
              image: YOUR_IMAGE
              command: [streamtrain, fit, --episodes-dir, /data/demos, --run-dir, /data/runs/reach, --batch-size, "64", --resume]
              resources:
                limits: {nvidia.com/gpu: 2, cpu: 16, memory: 64Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: YOUR_CLAIM}
---
# The workers' port has no authentication, so only they may reach each other. This takes effect only
# with a network plugin that enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: reach
spec:
  podSelector:
    matchLabels: {streamtrain-job: reach}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {streamtrain-job: reach}

# An elastic job on Kubernetes, with no operator and no shared volume:
#
#   kubectl create secret generic store --from-env-file=credentials.env
#   kubectl apply -f examples/kubernetes/elastic.yaml
#
# Replace the image with one whose working folder is a checkout, installed with '.[s3]', and the
# bucket with your own. credentials.env sets AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
# docs/elastic.md explains the rest.

# The rendezvous has a pod of its own, so that any training pod may go. Keep it off spot nodes. If
# it is lost, the training pods fail, and the Job starts new ones that resume the run.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rendezvous
spec:
  replicas: 1
  strategy:
    type: Recreate # two at once would split the job
  selector:
    matchLabels: {app: pretrain, role: rendezvous}
  template:
    metadata:
      labels: {app: pretrain, role: rendezvous}
    spec:
      containers:
        - name: rendezvous
          image: megatron-lite
          command: [python, examples/spot/rendezvous.py, $(POD_IP), "29400"]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          readinessProbe:
            tcpSocket: {port: 29400}
---
apiVersion: v1
kind: Service
metadata:
  name: rendezvous
spec:
  selector: {app: pretrain, role: rendezvous}
  ports:
    - port: 29400
---
# torchrun, gloo and NCCL ask nobody who connects, so only the job's own pods may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pretrain
spec:
  podSelector:
    matchLabels: {app: pretrain}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: pretrain}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: pretrain
spec:
  # With no `completions`, a lost pod is replaced until one has succeeded. The job trains with the
  # pods that have found a node, and the others stay pending.
  parallelism: 8
  backoffLimit: 50
  podFailurePolicy:
    rules:
      - action: Ignore # a preemption is no failure
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    metadata:
      labels: {app: pretrain, role: trainer}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 600 # for the save that SIGTERM begins
      containers:
        - name: trainer
          image: megatron-lite
          command: [bash, examples/spot/train.sh]
          args: [--keep-last-checkpoints, "3"] # any flags of pretrain_gpt.py
          envFrom:
            - secretRef: {name: store}
          env:
            - {name: STORE, value: "s3://my-bucket"}
            - {name: NODES, value: "1:8"} # MAX is the Job's parallelism
            - {name: RANKS, value: "8"}
            - {name: RENDEZVOUS, value: "rendezvous:29400"}
            - name: JOB_ID # new each time that the Job is created
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
            # torchrun's --local-addr, since other pods cannot look up this one's name
            - name: PET_LOCAL_ADDR
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm} # NCCL needs more than the default
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory}

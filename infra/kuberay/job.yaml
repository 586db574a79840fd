# From videos to a registered model, on a cluster that ends with the job.
# docs/deploying.md says how to make the images, the ConfigMap and the Secret.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: vidray-run
spec:
  entrypoint: >-
    vidray run sevit-mar
    ingest.source=s3://corpus/questions.csv
    store=s3://corpus/store
    checkpoint_folder=s3://corpus/checkpoints
    alias=champion
    workers=8
  # Each retry gets a new cluster, and resumes from what is in the bucket.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  # Time to read Ray's logs, which go with the cluster.
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay makes a random token, and keeps it in a Secret named after the cluster.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    # A new pod must fetch its models again, so an idle one is kept for a while.
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      # Keeps models and decoders off the head, whose loss ends the cluster.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray
              image: registry.example.com/vidray:cpu
              envFrom: &settings
                - configMapRef: {name: vidray-settings}
              env: &secrets
                - name: AWS_ACCESS_KEY_ID
                  valueFrom: {secretKeyRef: {name: vidray-credentials, key: AWS_ACCESS_KEY_ID}}
                - name: AWS_SECRET_ACCESS_KEY
                  valueFrom: {secretKeyRef: {name: vidray-credentials, key: AWS_SECRET_ACCESS_KEY}}
              # KubeRay mounts a /dev/shm as large as the memory limit, in every Ray container.
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: cpu
        minReplicas: 1
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: registry.example.com/vidray:cpu
                envFrom: *settings
                env: *secrets
                resources:
                  limits: {cpu: "8", memory: 32Gi}
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: registry.example.com/vidray:gpu
                envFrom: *settings
                env: *secrets
                resources:
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}

# Serves the registered model at vidray-api-serve-svc:8000.
# docs/deploying.md says how to make the images, the ConfigMap and the Secret.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vidray-library
spec:
  # Its storage class must support `flock`.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: vidray-api
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: vidray
        route_prefix: /
        import_path: vidray_serving.application:build
        args:
          model: models:/sevit-mar@champion
          store: s3://corpus/store
          library: /library
          max_pending: 256
        # Left alone, these would be sized for the nodes that are up at deployment.
        deployments:
          - name: Api
            ray_actor_options: {num_cpus: 1}
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 128
              downscale_delay_s: 300
          - name: Retriever
            ray_actor_options: {num_cpus: 2}
            autoscaling_config:
              min_replicas: 1
              max_replicas: 8
              target_ongoing_requests: 16
              downscale_delay_s: 300
          - name: Indexer
            ray_actor_options: {num_cpus: 2, num_gpus: 0.2}
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 2
              downscale_delay_s: 300
          - name: Generator
            ray_actor_options: {num_cpus: 2, num_gpus: 0.55}
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 4
              downscale_delay_s: 300
  rayClusterConfig:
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
          securityContext: &owner {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          volumes: &volumes
            - name: library
              persistentVolumeClaim: {claimName: vidray-library}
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
                - name: VIDRAY_API_KEY
                  valueFrom: {secretKeyRef: {name: vidray-credentials, key: VIDRAY_API_KEY}}
              volumeMounts: &mounts
                - {name: library, mountPath: /library}
              # KubeRay mounts a /dev/shm as large as the memory limit, in every Ray container.
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: cpu
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *owner
            volumes: *volumes
            containers:
              - name: ray
                image: registry.example.com/vidray:cpu
                envFrom: *settings
                env: *secrets
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "8", memory: 32Gi}
      - groupName: gpu
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            securityContext: *owner
            volumes: *volumes
            containers:
              - name: ray
                image: registry.example.com/vidray:gpu
                envFrom: *settings
                env: *secrets
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}

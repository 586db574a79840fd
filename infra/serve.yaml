# serve deploy infra/serve.yaml
#
# Every node needs vidray installed, and this in its environment:
#   VIDRAY_API_KEY        without it, only requests from a proxy's own node are served
#   MLFLOW_TRACKING_URI   for a models:/ name, which each node downloads for itself
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: vidray
    route_prefix: /
    import_path: vidray_serving.application:build
    args:
      # model: models:/sevit-mar@champion
      # store: s3://corpus/store
      # Uploads need a directory that all nodes share; by default it is VIDRAY_HOME/library.
      # library: /shared/library
      # Without such a directory, serve the store alone:
      # uploads: false
      max_upload_mb: 1024
      max_pending: 256
      shards: 2
      downscale_seconds: 300

    # Replicas are sized for the nodes and GPUs that are there at deployment. On a cluster that
    # adds nodes on demand, say what they need:
    #
    # deployments:
    #   - name: Generator
    #     ray_actor_options: {num_cpus: 2, num_gpus: 0.55}
    #     autoscaling_config: {min_replicas: 1, max_replicas: 8, target_ongoing_requests: 4}
    #   - name: Indexer  # only with uploads
    #     ray_actor_options: {num_cpus: 2, num_gpus: 0.2}
    #     autoscaling_config: {min_replicas: 1, max_replicas: 4, target_ongoing_requests: 2}
    #   - name: Retriever
    #     ray_actor_options: {num_cpus: 1, num_gpus: 0.1}

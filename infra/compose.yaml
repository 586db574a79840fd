# Ray, MLflow and object storage on one machine. docs/deploying.md says how to set the secrets.
name: vidray

x-s3-keys: &s3-keys
  # Not named AWS_* outside, so that the shell's keys for a real account are never picked up.
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?set it to a random name}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it to a long random value}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://storage:8333
  AWS_REGION: us-east-1

x-vidray: &vidray
  build: {context: .., dockerfile: infra/Dockerfile, target: cpu}
  init: true
  restart: unless-stopped

x-node: &node
  <<: *vidray
  environment:
    <<: *s3-client
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random value}
    VIDRAY_API_KEY: ${VIDRAY_API_KEY:?set it to a long random value}
    MLFLOW_TRACKING_URI: http://mlflow:5000
  # Ray's object store lives there, and Docker's default is 64 MB.
  shm_size: ${SHM_SIZE:-10gb}
  ulimits:
    nofile: 65536
  volumes: ["data:/data"]

x-worker: &worker
  <<: *node
  command: ray start --block --address=head:6379
  depends_on:
    head: {condition: service_healthy}

services:
  head:
    <<: *node
    # The workers count this machine's cores already.
    command: ray start --block --head --port=6379 --dashboard-host=0.0.0.0 --num-cpus=0
    ports: ["127.0.0.1:8265:8265", "127.0.0.1:8000:8000"]
    healthcheck:
      test: ray health-check --address=127.0.0.1:6379
      start_period: 2m
    depends_on:
      bucket: {condition: service_completed_successfully}
      mlflow: {condition: service_healthy}

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: .., dockerfile: infra/Dockerfile, target: gpu}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  mlflow:
    <<: *vidray
    # The server hands out the artifacts itself. From S3 it would send clients to presigned URLs,
    # whose host name means nothing outside this network.
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=2
      - --backend-store-uri=sqlite:////data/mlflow.db
      - --artifacts-destination=/data/artifacts
      # By default, requests for a service's name are refused.
      - --allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000
    environment:
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["mlflow:/data"]
    healthcheck:
      test: wget -q -O /dev/null http://127.0.0.1:5000/health
      start_period: 2m

  storage:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command:
      - server
      - -dir=/data
      # The master, the filer and the volume server ask for no key, so they stay on loopback.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment: *s3-keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["storage:/data"]
    healthcheck:
      test: wget -q -O /dev/null http://127.0.0.1:8333/healthz
      start_period: 2m

  bucket:
    <<: *vidray
    restart: "no"
    command:
      - python
      - -c
      - |
        import os
        from pyarrow.fs import S3FileSystem
        url, region = os.environ["AWS_ENDPOINT_URL"], os.environ["AWS_REGION"]
        s3 = S3FileSystem(endpoint_override=url, region=region, allow_bucket_creation=True)
        s3.create_dir("corpus")
    environment: *s3-client
    depends_on:
      storage: {condition: service_healthy}

volumes:
  data:
  mlflow:
  storage:

# serve run examples/ray-serve.yaml
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: plait
    route_prefix: /
    import_path: plait.ray:build
    args: # those of plait.create_app; each replica reserves a GPU for each of its ranks
      model: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
      tensor_parallel_size: 1
      max_num_seqs: 128
    deployments:
      - name: Replica
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 64 # running and queued, for each replica
          upscale_delay_s: 15
          downscale_delay_s: 600
        graceful_shutdown_timeout_s: 120
      - name: Gateway
        num_replicas: 2

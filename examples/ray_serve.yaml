# Run: serve run examples/ray_serve.yaml
http_options:
  host: 127.0.0.1 # Ray's own default is every interface
  port: 8000

applications:
  - name: chat
    import_path: ct2stream.server.ray:build_app
    args:
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      num_cpus: 1 # the cores of each replica
      replicas: 2 # a conversation keeps to one of them, where its prefix is cached
      # Or, in place of replicas:
      # autoscaling: {min_replicas: 1, max_replicas: 8}

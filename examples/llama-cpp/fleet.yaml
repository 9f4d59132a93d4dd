# Real llama.cpp servers on this machine's CPUs, one thread each. See README.md beside this file.
listen: 127.0.0.1:9090
gateway:
  listen: 127.0.0.1:8080
  classes: {default: {deadline: 1m}} # these clients would rather wait than be refused
tick: 2s
models:
  smol:
    slo: {ttft: 3s}
    replicas: {min: 1, max: 2}
    start_time: 5s
    fleet:
      local:
        command: >-
          ../../.testbed/llama/bin/llama-server --model ../../.testbed/smol-q8.gguf --alias smol
          --host 127.0.0.1 --port {port} --metrics --parallel 4 --ctx-size 4096 --threads 1
          --threads-http 32 --cache-ram 0 --offline --no-webui

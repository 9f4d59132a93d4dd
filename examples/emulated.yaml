# A live fleet that needs no GPU:  warmfleet run -c examples/emulated.yaml
listen: 127.0.0.1:9090
gateway: {listen: 127.0.0.1:8080}
tick: 5s
models:
  chat:
    slo: {ttft: 3s, tpot: 150ms}
    replicas: {min: 1, max: 6}
    start_time: 20s
    fleet:
      local:
        command: warmfleet emulate --profile llama-70b.yaml --model chat --start-time 20s --port {port}

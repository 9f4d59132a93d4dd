# The benchmark's fleet. To replay a week of your own traffic against it:
#   warmfleet replay requests.csv -c examples/replay.yaml --learn --skip 24h
models:
  chat:
    slo: {ttft: 3s, tpot: 150ms, attainment: 99%}
    replicas: {min: 1, max: 100}
    start_time: 10m
    cost_per_hour: 43.92
    profile: llama-70b.yaml

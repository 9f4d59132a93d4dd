"""What prefix affinity does for Mooncake's conversations on fixed fleets, in the replay.

Usage: python benchmarks/prefix_affinity.py
"""

import json
import subprocess
import sys
import tempfile

from cases import DATA, ROOT, require_data

TRAFFIC = DATA / "requests/mooncake-conversation.jsonl"
FLEETS = 7, 8, 10, 12, 16
# The longest prompts take 15 s on an idle replica. Next to nothing may be shed, since a request
# that is shed has no first token and so would flatter the mean.
MODEL = {
    "slo": {"ttft": "60s"},
    "replicas": {"min": 1, "max": max(FLEETS)},
    "profile": str(ROOT / "examples/llama-70b.yaml"),
}
ROUTES = {
    "no gateway": [],
    "gateway, no affinity": ["--gateway", "--no-prefix-affinity"],
    "gateway, affinity": ["--gateway"],
}


def replay(config: str, replicas: int, options: list[str]) -> dict:
    command = [sys.executable, "-m", "warmfleet", "replay", TRAFFIC, "-c", config, "--json"]
    done = subprocess.run(
        [*command, "--policy", f"fixed:{replicas}", *options], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


require_data()
with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
    json.dump({"models": {"chat": MODEL}}, config)
    config.flush()
    print("| Replicas | Route | Cache hits | Mean TTFT | Against no affinity | Shed | Attainment |")
    for replicas in FLEETS:
        results = {name: replay(config.name, replicas, options) for name, options in ROUTES.items()}
        for name, result in results.items():
            change = result["mean_ttft_s"] / results["gateway, no affinity"]["mean_ttft_s"] - 1
            print(
                f"| {replicas} | {name} | {result['cache_hit_rate']:.1%} "
                f"| {result['mean_ttft_s']:.2f} s | {change:+.1%} | {result.get('shed', 0)} "
                f"| {result['attainment']:.2%} |"
            )

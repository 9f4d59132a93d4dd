"""`init` on prefill and decode workloads of one model."""

import json
from pathlib import Path

import pytest
import yaml

from warmfleet.config.load import load_settings

VLLM = ["vllm", "serve", "org/chat"]
SGLANG = ["python3", "-m", "sglang.launch_server", "--model-path", "org/chat"]
SIDECAR = {"name": "proxy", "image": "ghcr.io/llm-d/llm-d-routing-sidecar:v0.4.0"}


def transferring(role, connector="NixlConnector"):
    return [*VLLM, "--kv-transfer-config", json.dumps({"kv_connector": connector, "kv_role": role})]


def workload(name, command, role=None, sidecars=()):
    pod = {"initContainers": list(sidecars), "containers": [{"name": "e", "command": command}]}
    labels = {"app": "chat"} | ({"llm-d.ai/role": role} if role else {})
    spec = {"replicas": 2, "template": {"metadata": {"labels": labels}, "spec": pod}}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def scaled(cli, *workloads):
    Path("m.yaml").write_text(yaml.safe_dump_all(workloads))
    code, printed, said = cli("init m.yaml")
    assert code == 0, said
    settings = load_settings(Path("fleet.yaml"))
    fleets = {name: settings.pools(name)[0][1].kubernetes for name in settings.models}
    assert {each.mode for each in fleets.values()} == {"shadow"}
    return {name: each.workload.name for name, each in fleets.items()}, printed


BOTH = transferring("kv_both")
SCRIPT = 'vllm serve org/chat --kv-transfer-config \'{"kv_role": "kv_producer"}\''
PAIRS = {
    "labels": (workload("a", BOTH, "prefill"), workload("b", BOTH, "decode")),
    "sidecar": (workload("a", BOTH), workload("b", BOTH, sidecars=[SIDECAR])),
    "names": (workload("chat-prefill", BOTH), workload("chat-decode", BOTH)),
    "kv roles": (
        workload("a", transferring("kv_producer")),
        workload("b", transferring("kv_consumer")),
    ),
    "script": (workload("a", ["sh", "-c", SCRIPT]), workload("b", BOTH)),
    "dotted": (
        workload("a", [*VLLM, "--kv-transfer-config.kv_role=kv_producer"]),
        workload("b", [*VLLM, "--kv-transfer-config.kv_role", "kv_consumer"]),
    ),
    "sglang": (
        workload("a", [*SGLANG, "--disaggregation-mode", "prefill"]),
        workload("b", [*SGLANG, "--disaggregation-mode=decode"]),
    ),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("pair", PAIRS)
def test_the_two_roles_are_one_model_and_only_decode_is_scaled(cli, pair, order):
    prefill, decode = (each["metadata"]["name"] for each in PAIRS[pair])
    models, printed = scaled(cli, *PAIRS[pair][::order])
    assert models == {"org/chat": decode}
    for text in printed, Path("fleet.yaml").read_text():
        assert f"'deployment/{prefill}' only prefills for 'org/chat'" in text


def test_engines_that_only_offload_their_cache_are_all_kept(cli):
    offloading = transferring("kv_both", "LMCacheConnectorV1")
    models, printed = scaled(cli, workload("a", offloading), workload("b", offloading))
    assert sorted(models.values()) == ["a", "b"]
    assert "prefill" not in printed


def test_prefill_alone_is_no_model(cli):
    Path("m.yaml").write_text(yaml.safe_dump(PAIRS["labels"][0]))
    code, _, said = cli("init m.yaml")
    assert (code, "only prefills" in said, Path("fleet.yaml").exists()) == (2, True, False)

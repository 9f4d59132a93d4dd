"""A stand-in for the kubelet of one node. It runs each pod's first container as a process.

A pod has a loopback address of its own, which replaces 0.0.0.0 in its arguments and files, and a
mount namespace in which /run holds its volumes and its service account. Images, users, limits and
liveness probes are not enforced. A pod that is deleted is killed as soon as its `preStop` sleep is
over, with no grace period, so a stream that is still on it is cut.
"""

import base64
import os
import re
import ssl
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

from tests.live import get

NODE, POOL, GPUS = "node", "gpu-pool", 8
_ENTER = 'mount --bind "$0" /run && cd "$1" && shift && exec "$@"'


def now():
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


class Container:
    def __init__(self, folder, ip):
        self.folder, self.ip, self.began = folder, ip, now()
        self.process = self.status = self.ready_at = self.deleted_s = None
        self.log = folder / "log"

    def kill(self):
        self.process.kill()
        self.process.wait()

    def is_in_pre_stop(self, spec):
        self.deleted_s = self.deleted_s or time.monotonic()
        sleep = spec.get("lifecycle", {}).get("preStop", {}).get("sleep", {})
        return time.monotonic() < self.deleted_s + sleep.get("seconds", 0)


class Kubelet:
    def __init__(self, cluster, folder):
        self._cluster, self._folder, self._numbers = cluster, folder, count(2)
        self.containers = {}  # by namespace and name
        self.notices = set()  # the pods whose node is shutting down
        self._stop = threading.Event()
        self._logs = self._serve_logs()
        room = {"cpu": "64", "memory": "256Gi", "pods": "100", "nvidia.com/gpu": str(GPUS)}
        status = {
            "capacity": room,
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._logs.server_port}},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        metadata = {"name": NODE, "labels": {"cloud.google.com/gke-nodepool": POOL}}
        cluster.call("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})
        cluster.call("PATCH", f"/api/v1/nodes/{NODE}", {"spec": {"taints": None}})
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def close(self):
        self._stop.set()
        self._thread.join()
        self._logs.shutdown()
        self._logs.server_close()
        for container in self.containers.values():
            container.kill()

    def running(self, namespace, deployment):
        found = list(self.containers.items())
        ours = [
            c for (at, pod), c in found if (at, pod.rsplit("-", 2)[0]) == (namespace, deployment)
        ]
        return [each for each in ours if each.process.poll() is None]

    def _resolve(self, service):
        """A Service's name stands for a pod of the Deployment that has the same name."""
        if not (pods := self.running(service[2], service[1])):
            raise OSError(f"{service[0]} has no pod yet")
        return pods[0].ip

    def _run(self):
        while not self._stop.wait(0.25):
            with suppress(OSError, HTTPException):
                pods = self._cluster.call("GET", f"/api/v1/pods?fieldSelector=spec.nodeName={NODE}")
                for pod in pods["items"]:
                    with suppress(OSError):
                        self._tend(pod)

    def _tend(self, pod):
        key = pod["metadata"]["namespace"], pod["metadata"]["name"]
        path = "/api/v1/namespaces/{}/pods/{}".format(*key)
        if "deletionTimestamp" in pod["metadata"]:
            if container := self.containers.get(key):
                if container.is_in_pre_stop(pod["spec"]["containers"][0]):
                    return
                self.containers.pop(key).kill()
            self._cluster.call("DELETE", f"{path}?gracePeriodSeconds=0")
            return
        if key not in self.containers:
            self.containers[key] = self._start(pod)
        container = self.containers[key]
        if (status := self._status(pod, container)) != container.status:
            self._cluster.call("PATCH", f"{path}/status", {"status": status})
            container.status = status

    def _status(self, pod, container):
        spec, code = pod["spec"]["containers"][0], container.process.poll()
        if "readinessProbe" not in spec:
            container.ready_at = container.began
        elif not container.ready_at:
            port, path = (
                spec["ports"][0]["containerPort"],
                spec["readinessProbe"]["httpGet"]["path"],
            )
            with suppress(OSError):
                get(f"http://{container.ip}:{port}{path}")
                container.ready_at = now()
        is_ready = bool(container.ready_at) and code is None
        own = {"name": spec["name"], "image": spec["image"], "imageID": "", "ready": is_ready}
        own |= {"restartCount": 0, "state": {"running": {"startedAt": container.began}}}
        if code is not None:  # it is not started again
            own["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}
            own |= {"restartCount": 2, "lastState": {"terminated": {"exitCode": code}}}
        ready = {"type": "Ready", "status": str(is_ready)}
        ready["lastTransitionTime"] = container.ready_at or container.began
        scheduled = {
            "type": "PodScheduled",
            "status": "True",
            "lastTransitionTime": container.began,
        }
        notice = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}
        return {
            "phase": "Running",
            "podIP": container.ip,
            "podIPs": [{"ip": container.ip}],
            "startTime": container.began,
            "conditions": [scheduled, ready, *[notice] * (pod["metadata"]["name"] in self.notices)],
            "containerStatuses": [own],
        }

    def _start(self, pod):
        spec = pod["spec"]["containers"][0]
        words = [*spec["command"], *spec.get("args", ())]
        words = [re.sub(r"([\w-]+)\.([\w-]+)\.svc", self._resolve, word) for word in words]
        number = next(self._numbers)
        here = f"/api/v1/namespaces/{pod['metadata']['namespace']}"
        folder = self._folder / f"{pod['metadata']['name']}-{number}"
        container = Container(folder, f"127.1.{os.getpid() % 250}.{number}")
        volumes = {each["name"]: each for each in pod["spec"]["volumes"]}
        for mount in spec["volumeMounts"]:
            inside = mount["mountPath"].removeprefix("/var").removeprefix("/run/")
            (place := folder / "run" / inside).mkdir(parents=True)
            for name, text in self._files(pod, here, volumes[mount["name"]]).items():
                (place / name).write_text(text.replace("0.0.0.0", container.ip))
        environment = {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "OMP_NUM_THREADS": "1",
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self._cluster.port),
        } | {each["name"]: self._value(each, here, container) for each in spec.get("env", ())}
        words = [w.replace("$(POD_IP)", "0.0.0.0").replace("0.0.0.0", container.ip) for w in words]
        enter = ["unshare", "-rm", "sh", "-c", _ENTER, folder / "run", spec.get("workingDir", "/")]
        with container.log.open("w") as log:
            container.process = subprocess.Popen(
                [*enter, *words], env=environment, stdout=log, stderr=log
            )
        return container

    def _files(self, pod, here, volume):
        if "configMap" in volume:
            return self._cluster.call("GET", f"{here}/configmaps/{volume['configMap']['name']}")[
                "data"
            ]
        if "projected" not in volume:
            return {}
        account = f"{here}/serviceaccounts/{pod['spec']['serviceAccountName']}/token"
        return {
            "token": self._cluster.call("POST", account, {"spec": {}})["status"]["token"],
            "namespace": pod["metadata"]["namespace"],
            "ca.crt": (self._folder / "tls.crt").read_text(),
        }

    def _value(self, variable, here, container):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                secret = self._cluster.call("GET", f"{here}/secrets/{name}")
                return base64.b64decode(secret["data"][key]).decode()
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return container.ip
        return variable["value"]

    def _serve_logs(self):
        containers = self.containers

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                _, _, namespace, name, _ = urlsplit(self.path).path.split("/")
                self.send_response(200)
                self.end_headers()
                self.wfile.write(containers[namespace, name].log.read_bytes())

            def log_message(self, *_):
                pass

        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self._folder / "tls.crt", self._folder / "tls.key")
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return server

"""Stands in for a kubelet: runs a namespace's pods as local processes, each on its own loopback address.

Commands, variables, mounts and probes come from each pod as the API server has it, and from its image's stage of the
Dockerfile. Only `0.0.0.0` and the mount paths are rewritten.
"""

import base64
import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.k8s import dockerfile

STAND_INS = Path(__file__).with_name("stand_ins")
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Pod:
    def __init__(self, node, pod):
        self.spec = pod["spec"]
        self.labels = pod["metadata"]["labels"]
        self.folder = node.folder / pod["metadata"]["name"]
        self.address = f"127.{1 + secrets.randbelow(250)}.{secrets.randbelow(250)}.{1 + secrets.randbelow(250)}"
        (self.container,) = self.spec["containers"]
        self.ports = {port["name"]: port["containerPort"] for port in self.container.get("ports", ())}
        self.started = self.ready = False
        self.reported = None
        stage = re.search(r"draftlane-(\w+):", self.container["image"])[1]
        held = {each["metadata"]["name"]: each["data"] for each in node.site.list("secrets")}
        self._mount(held, node.hub)
        env = {name: self._localise(value) for name, value in dockerfile.variables(stage).items()}
        for each in self.container["env"]:
            if not (source := each.get("valueFrom", {}).get("secretKeyRef")):
                env[each["name"]] = self._localise(each["value"].replace("$$", "$"))
            elif source["key"] in held.get(source["name"], ()) or not source.get("optional"):
                env[each["name"]] = base64.b64decode(held[source["name"]][source["key"]]).decode()
        env |= {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "PYTHONPATH": str(STAND_INS)}
        env |= {"NODE_FOLDER": str(node.folder), "HF_HUB_OFFLINE": "1"}
        (self.folder / "process.json").write_text(json.dumps([self.address, env]))
        command = self.container.get("command", dockerfile.entry_point(stage)) + self.container.get("args", [])
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, env=env, cwd="/", stdout=log, stderr=log, start_new_session=True)

    def _mount(self, held, hub):
        for volume in self.spec["volumes"]:
            (folder := self.folder / volume["name"]).mkdir(parents=True)
            if secret := volume.get("secret"):
                for name, content in held[secret["secretName"]].items():
                    (folder / name).write_bytes(base64.b64decode(content))
            if volume["name"] == "models":
                (folder / "hub").symlink_to(hub)

    def _localise(self, value):
        for mount in self.container["volumeMounts"]:
            if value.startswith(mount["mountPath"]):
                return value.replace(mount["mountPath"], str(self.folder / mount["name"]), 1)
        assert not value.startswith("/"), f"{value} is on the read-only root"
        return value.replace("0.0.0.0", self.address)

    def passes(self, name):
        if not (probe := self.container.get(name)):
            return True
        try:
            if http := probe.get("httpGet"):
                return bool(self.get(http["port"], http["path"]))
            with grpc.insecure_channel(
                f"{self.address}:{probe['grpc']['port']}", [("grpc.enable_http_proxy", 0)]
            ) as to:
                request = health_pb2.HealthCheckRequest(service=probe["grpc"]["service"])
                return health_pb2_grpc.HealthStub(to).Check(request, 5).status == health_pb2.HealthCheckResponse.SERVING
        except (OSError, grpc.RpcError):
            return False

    def get(self, port, path):
        with HTTP.open(f"http://{self.address}:{self.ports[port]}{path}", timeout=5) as response:
            return response.read().decode()

    def status(self):
        code = self.process.poll()
        phase = "Running"
        state = {"state": {"running": {}}}
        self.started = self.started or self.passes("startupProbe")
        self.ready = code is None and self.started and self.passes("readinessProbe")
        if code is not None:
            ended = {"terminated": {"exitCode": code, "message": (self.folder / "log").read_text()[-2048:]}}
            if self.spec["restartPolicy"] == "Never":
                phase = "Failed" if code else "Succeeded"
                state = {"state": ended}
            else:
                state = {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": ended}
        container = {"name": self.container["name"], "ready": self.ready, **state}
        conditions = [{"type": "Ready", "status": str(self.ready)}]
        return {"phase": phase, "podIP": self.address, "conditions": conditions, "containerStatuses": [container]}


class Node:
    def __init__(self, site, hub):
        self.site = site
        self.hub = hub
        self.folder = site.folder / "node"
        self.pods = {}
        self.gone = []
        self.folder.mkdir()
        site.env = site.env | {"PATH": f"{STAND_INS}:{site.env['PATH']}", "REAL_KUBECTL": shutil.which("kubectl")}
        site.env["NODE_FOLDER"] = str(self.folder)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._stopping.set()
        self._thread.join()
        for pod in (*self.pods.values(), *self.gone):
            if pod.process.poll() is None:
                os.killpg(pod.process.pid, signal.SIGKILL)
                pod.process.wait()
            print(pod.folder.name, (pod.folder / "log").read_text()[-3000:], sep="\n")

    def ready(self, role):
        return [p for p in list(self.pods.values()) if p.ready and p.labels["app.kubernetes.io/component"] == role]

    def _run(self):
        while not self._stopping.wait(0.3):
            self._publish_names()
            wanted = {pod["metadata"]["name"]: pod for pod in self.site.list("pods")}
            for name in self.pods.keys() - wanted.keys():
                self.gone.append(self.pods.pop(name))
                self.gone[-1].process.terminate()
            for name in wanted.keys() - self.pods.keys():
                self.pods[name] = Pod(self, wanted[name])
            for name, pod in self.pods.items():
                if (status := pod.status()) != pod.reported:
                    path = f"/api/v1/namespaces/{self.site.namespace}/pods/{name}/status"
                    with contextlib.suppress(urllib.error.HTTPError):  # it has just been deleted
                        self.site.server.call(path, "PATCH", {"status": status})
                        pod.reported = status

    def _publish_names(self):
        hosts = {}
        for service in self.site.list("services"):
            spec = service["spec"]
            found = [p.address for p in self.pods.values() if p.ready and spec["selector"].items() <= p.labels.items()]
            hosts[service["metadata"]["name"]] = found if spec["clusterIP"] == "None" else found[:1]
        (self.folder / "dns.new").write_text(json.dumps(hosts))
        (self.folder / "dns.new").replace(self.folder / "dns.json")

"""Runs a compiled pipeline by the rules of KFP's driver and launcher, versions 2.14 to 2.17.

Each step is a process in an empty directory that is deleted after it. Its environment is only what
the pod would have, and its artifacts come from MinIO and go back there.
"""

import json
import re
import shutil
import subprocess
import sys
import uuid
from graphlib import TopologicalSorter
from pathlib import Path
from urllib.parse import urlsplit

import yaml

_PYTHON_TYPES = {
    "NUMBER_INTEGER": float,
    "NUMBER_DOUBLE": float,
    "BOOLEAN": bool,
    "LIST": list,
    "STRUCT": dict,
}


def _convert_to_protobuf(value):
    """Protobuf's values have no integers and no order of keys."""
    return json.loads(json.dumps(value, sort_keys=True), parse_int=float)


def _check_types(parameters, component):
    """The driver writes anything as text for a string, and refuses every other mismatch."""
    parameters = _convert_to_protobuf(parameters)
    for name, spec in component.get("inputDefinitions", {}).get("parameters", {}).items():
        if name not in parameters:
            continue
        value, kind = parameters[name], spec["parameterType"]
        if kind == "STRING":
            parameters[name] = value if isinstance(value, str) else json.dumps(value)
        else:
            assert isinstance(value, _PYTHON_TYPES[kind]), f"{name} must be a {kind}, not {value!r}"
    return parameters


class _Dag:
    """A DAG's inputs and its finished tasks' outputs: parameters and lists of artifacts."""

    def __init__(self, parameters, artifacts):
        self.parameters, self.artifacts, self.task_outputs = parameters, artifacts, {}
        self.empty_loops = set()

    def resolve_parameter(self, spec):
        if "componentInputParameter" in spec:
            value = self.parameters[spec["componentInputParameter"]]
        elif "taskOutputParameter" in spec:
            source = spec["taskOutputParameter"]
            value = self.task_outputs[source["producerTask"]][source["outputParameterKey"]]
        else:
            value = spec["runtimeValue"]["constant"]
        if selector := spec.get("parameterExpressionSelector"):
            (key,) = re.fullmatch(r'parseJson\(string_value\)\["(\w+)"\]', selector).groups()
            value = (json.loads(value) if isinstance(value, str) else value)[key]
        return value

    def resolve_artifact(self, spec):
        if "componentInputArtifact" in spec:
            return self.artifacts[spec["componentInputArtifact"]]
        source = spec["taskOutputArtifact"]
        # resolveUpstreamArtifacts collects only if the producer itself has iterations. Otherwise
        # it looks for a subtask that never ran. CollectInputs, which it calls, accepts empty loops.
        assert source["producerTask"] not in self.empty_loops, "can't collect from an empty loop"
        return self.task_outputs[source["producerTask"]][source["outputArtifactKey"]]


class Backend:
    """`objects` maps the names of Secrets and ConfigMaps to their data.

    Every step gets its pod spec. With `only`, just the steps so named are started.
    """

    def __init__(self, client, bucket, objects, directory, only=None):
        self.client, self.bucket, self.objects, self.directory = client, bucket, objects, directory
        self._only, self.run_id = only, str(uuid.uuid4())
        self.pods, self.outputs, self.logs = {}, {}, {}

    def run(self, pipeline, parameters):
        self.spec, platform = yaml.load_all(pipeline, yaml.CSafeLoader)
        self.kubernetes = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
        root = self.spec["root"]
        assert set(parameters) == set(root["inputDefinitions"]["parameters"])
        self._run_dag(root, _check_types(parameters, root), {}, "")

    def _run_dag(self, component, parameters, artifacts, suffix):
        dag, tasks = _Dag(parameters, artifacts), component["dag"]["tasks"]
        order = TopologicalSorter({name: t.get("dependentTasks", []) for name, t in tasks.items()})
        for name in order.static_order():
            dag.task_outputs[name] = self._run_task(name, tasks[name], dag, suffix)
        return dag

    def _run_task(self, name, task, dag, suffix):
        assert "triggerPolicy" not in task, "conditions are not modelled here"
        component, inputs = self.spec["components"][task["componentRef"]["name"]], task["inputs"]
        parameters = {
            key: dag.resolve_parameter(s) for key, s in inputs.get("parameters", {}).items()
        }
        parameters = {
            key: self.run_id if value == "{{$.pipeline_job_uuid}}" else value
            for key, value in parameters.items()
        }
        parameters = _check_types(parameters, component)
        artifacts = {
            key: dag.resolve_artifact(spec) for key, spec in inputs.get("artifacts", {}).items()
        }
        if "dag" in component:
            # Backend 2.14 stores a loop under its display name, and looks it up by its key.
            assert task["taskInfo"]["name"] == name, "a loop's outputs are lost if it is renamed"
            iterator = task["parameterIterator"]
            if "raw" in iterator["items"]:
                items = json.loads(iterator["items"]["raw"])
            else:
                items = parameters.pop(iterator["items"]["inputParameter"])
            if not items:
                dag.empty_loops.add(name)
            iterations = [parameters | {iterator["itemInput"]: item} for item in items]
            return self._run_loop(component, iterations, artifacts)
        name += suffix
        self.pods[name] = self._build_pod_spec(component["executorLabel"], parameters, dag)
        expected = component["outputDefinitions"].get("artifacts", {})
        if self._only is None or name in self._only:
            self.outputs[name] = self._launch_step(name, parameters, artifacts, expected)
        return self.outputs.get(name, {key: [] for key in expected})

    def _run_loop(self, component, iterations, artifacts):
        """Nested loops give one flat list. A step is named by its index in the innermost loop."""
        outputs = component["dag"]["outputs"]["artifacts"]
        collected = {key: [] for key in outputs}
        for index, parameters in enumerate(iterations):
            dag = self._run_dag(
                component, _check_types(parameters, component), artifacts, f"-{index}"
            )
            for key, output in outputs.items():
                (source,) = output["artifactSelectors"]
                collected[key] += dag.task_outputs[source["producerSubtask"]][
                    source["outputArtifactKey"]
                ]
        return collected

    def _build_pod_spec(self, executor, parameters, dag):
        container = self.spec["deploymentSpec"]["executors"][executor]["container"]
        kubernetes, resources = self.kubernetes[executor], container["resources"]

        def resolve_text(placeholder):
            (name,) = re.fullmatch(r"{{\$.inputs.parameters\['(.+)'\]}}", placeholder).groups()
            return parameters[name] if isinstance(parameters[name], str) else ""

        limits = {"memory": resources["resourceMemoryLimit"]}
        if (gpu := resources.get("accelerator")) and resolve_text(gpu["resourceCount"]):
            limits[resolve_text(gpu["resourceType"])] = resolve_text(gpu["resourceCount"])
        requests = {
            "cpu": resources["resourceCpuRequest"],
            "memory": resources["resourceMemoryRequest"],
        }
        env = [
            {
                "name": pair["envVar"],
                "valueFrom": {
                    f"{kind}KeyRef": {"name": source[f"{kind}Name"], "key": pair[f"{kind}Key"]}
                },
            }
            for kind in ("secret", "configMap")
            for source in kubernetes[f"{kind}AsEnv"]
            for pair in source["keyToEnv"]
        ]
        main = {key: container[key] for key in ("image", "command", "args")}
        main |= {"name": "main", "env": env, "resources": {"requests": requests, "limits": limits}}
        selector = kubernetes.get("nodeSelector")
        return {
            "containers": [main],
            "nodeSelector": selector and dag.resolve_parameter(selector["nodeSelectorJson"]),
            "tolerations": [
                toleration
                for each in kubernetes.get("tolerations", [])
                for toleration in dag.resolve_parameter(each["tolerationJson"])
            ],
        }

    def _launch_step(self, name, parameters, artifacts, expected):
        (main,) = self.pods[name]["containers"]
        pod = self.directory / f"{name}-{uuid.uuid4().hex[:8]}"
        # The launcher mounts the bucket's paths at /s3, which a test can't.
        mount, result = pod / "s3", pod / "outputs" / "output_metadata.json"
        for directory in (pod / "work", pod / "tmp", result.parent):
            directory.mkdir(parents=True)
        # The UI and `submit` send this root with the run. `self.bucket` replaces its bucket.
        root = urlsplit(self.spec["defaultPipelineRoot"]).path.strip("/")
        outputs = {
            key: [{"key": f"{root}/{self.run_id}/{name}/{key}", "type": spec["artifactType"]}]
            for key, spec in expected.items()
        }
        for artifact in (each for artifact_list in artifacts.values() for each in artifact_list):
            for item in self.client.list_objects(self.bucket, artifact["key"], recursive=True):
                if f"{item.object_name}/".startswith(f"{artifact['key']}/"):
                    target = str(mount / item.object_name)
                    self.client.fget_object(self.bucket, item.object_name, target)
        for (artifact,) in outputs.values():
            (mount / artifact["key"]).parent.mkdir(parents=True, exist_ok=True)

        def describe_artifacts(groups):
            return {
                key: {
                    "artifacts": [
                        each | {"uri": str(mount / each["key"])} for each in artifact_list
                    ]
                }
                if artifact_list
                else {}  # Protobuf's JSON omits an empty list.
                for key, artifact_list in groups.items()
            }

        executor_input = json.dumps(
            {
                "inputs": {
                    "parameterValues": parameters,
                    "artifacts": describe_artifacts(artifacts),
                },
                "outputs": {"artifacts": describe_artifacts(outputs), "outputFile": str(result)},
            }
        )
        env = {"HOME": pod / "tmp", "TMPDIR": pod / "tmp", "KFP_POD_NAME": name}
        env["OMP_NUM_THREADS"] = "1"
        env["PATH"] = f"{Path(sys.executable).parent}:/usr/bin:/bin"
        for variable in main["env"]:
            (source,) = variable["valueFrom"].values()
            env[variable["name"]] = self.objects[source["name"]][source["key"]]
        arguments = [each.replace("{{$}}", executor_input) for each in main["args"]]
        step = subprocess.run(
            main["command"] + arguments, cwd=pod / "work", env=env, capture_output=True, text=True
        )
        self.logs[name] = step.stdout + step.stderr
        assert step.returncode == 0, f"{name} failed:\n{self.logs[name]}"

        written = json.loads(result.read_text(), parse_constant=_refuse_constant)
        for key, (artifact,) in outputs.items():
            (reported,) = written["artifacts"][key]["artifacts"]
            artifact["metadata"] = _convert_to_protobuf(reported["metadata"])
            path = mount / artifact["key"]
            for file in filter(Path.is_file, [path, *path.rglob("*")]):
                self.client.fput_object(self.bucket, str(file.relative_to(mount)), str(file))
        shutil.rmtree(pod)
        return written.get("parameterValues", {}) | outputs


def _refuse_constant(name):
    raise AssertionError(f"the launcher can't read {name}")

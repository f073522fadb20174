"""The commands of the examples for spot machines and Kubernetes, up to the start of torchrun."""

import shlex

import pytest
import yaml
from torch.distributed import run as torchrun

from megatron_lite.runtime.elastic import most_nodes
from megatron_lite.training.settings import read_settings
from tests.ranks import ROOT, train
from tests.runtime.commands import launch

# GPT-2's own files would have to be fetched.
TOKENIZER = ["--tokenizer-type", "NullTokenizer", "--vocab-size", "50256"]


def manifests():
    documents = yaml.safe_load_all((ROOT / "examples/kubernetes/elastic.yaml").read_text())
    return {document["kind"]: document["spec"] for document in documents}


def container_of(kind):
    [container] = manifests()[kind]["template"]["spec"]["containers"]
    return container


def spot():
    return "bash examples/spot/train.sh", {"RENDEZVOUS": "127.0.0.1:29400"}


def kubernetes():
    trainer = container_of("Job")
    variables = {each["name"]: each.get("value", "from-the-pod") for each in trainer["env"]}
    return shlex.join(trainer["command"] + trainer["args"]), variables


@pytest.mark.parametrize("example", [spot, kubernetes])
def test_the_example_is_an_elastic_job_whose_flags_fit_any_of_its_sizes(example, tmp_path):
    python = tmp_path / "python"  # which prints its arguments, and starts nothing
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    command, variables = example()
    variables |= {"STORE": tmp_path, "PATH": f"{tmp_path}:/usr/bin:/bin"}
    tool, *words = launch(command, cwd=ROOT, **variables).succeeded().stdout.splitlines()

    options = torchrun.parse_args(words)
    assert tool == str(ROOT / "tools/torchrun.py")
    assert most_nodes(options.nnodes, options.rdzv_backend) == 8
    flags = options.training_script_args + TOKENIZER
    for nodes in range(1, 9):
        settings = read_settings(flags, 8 * nodes, full_world_size=64)
        assert settings.layout.world_size == 8 * nodes
        assert settings.training.global_batch_size == 480
    assert "the flags are valid" in train(" ".join([*flags, "--dry-run"])).succeeded().stdout


def test_the_kubernetes_job_meets_at_its_own_service():
    specs = manifests()
    _, variables = kubernetes()
    _, script, _, port = container_of("Deployment")["command"]
    assert (ROOT / script).exists()
    assert variables["RENDEZVOUS"] == f"rendezvous:{port}"
    assert specs["Service"]["ports"] == [{"port": int(port)}]
    assert specs["Service"]["selector"] == specs["Deployment"]["template"]["metadata"]["labels"]
    assert variables["NODES"].endswith(f":{specs['Job']['parallelism']}")

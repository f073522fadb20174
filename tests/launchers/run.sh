#!/usr/bin/env bash
# Test under real Slurm, MPI, Ray and DLRover: as root on Debian, with the project's python on PATH.
# Arguments go to pytest. RAY_PYTHON names a python that already has the extra `ray`.
#
# The cluster lives in namespaces of its own, with no route out. Its processes, mounts and networks
# end with this script. Only the Debian packages stay.
set -euo pipefail
cd "$(dirname "$0")/../.."

if ((EUID != 0)); then
    echo "error: Slurm and network namespaces need root; run: sudo env \"PATH=\$PATH\" make test-launchers" >&2
    exit 1
fi

packages=(mpich openmpi-bin slurm-wlm munge libpmix-dev iproute2 procps)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
fi

TEST_CLUSTER=$(mktemp -d /tmp/cluster.XXXX) # short, since Ray puts sockets below it
trap 'rm -rf "$TEST_CLUSTER"' EXIT

if [[ -z ${RAY_PYTHON:-} ]]; then # on top of the project's environment, which stays as it is
    python -m venv "$TEST_CLUSTER/ray"
    RAY_PYTHON=$TEST_CLUSTER/ray/bin/python
    packages_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
    packages_of python >"$(packages_of "$RAY_PYTHON")/project.pth"
    "$RAY_PYTHON" -m pip install --quiet 'dlrover[ray]==0.6.1'
fi

export TEST_CLUSTER RAY_PYTHON
unshare --net --uts --mount --pid --fork --kill-child --mount-proc \
    bash tests/launchers/cluster.sh python -m pytest tests/runtime tests/launchers "$@"

#!/usr/bin/env bash
# Inside run.sh's namespaces: make the hosts head, node1 and node2, start Slurm, and run a command.
set -euo pipefail
if (($$ != 1)) || [[ $(ip route) ]]; then
    echo "error: this must run in fresh namespaces; use run.sh" >&2
    exit 1
fi
root=$TEST_CLUSTER
mkdir -p "$root"/{home,local,state,spool.node1,spool.node2}

hostname head
mount -t tmpfs none /run
printf '%s\n' '127.0.0.1 localhost' '10.77.0.10 head' '10.77.0.1 node1' '10.77.0.2 node2' >"$root/hosts"
mount --bind "$root/hosts" /etc/hosts
ip link set lo up
ip link add switch type bridge
ip address add 10.77.0.10/24 dev switch
ip link set switch up
for n in 1 2; do
    ip netns add "node$n"
    ip link add "port$n" type veth peer name eth0 netns "node$n"
    ip link set "port$n" master switch up
    ip -n "node$n" address add "10.77.0.$n/24" dev eth0
    ip -n "node$n" link set eth0 up
    ip -n "node$n" link set lo up
done

# on-host NAME COMMAND...: with that host's network and name, and a `local` folder of its own.
mkdir "$root/bin"
cat >"$root/bin/on-host" <<'END'
#!/bin/sh
exec ip netns exec "$1" unshare --uts sh -c \
    'hostname "$0" && mount -t tmpfs none "$TEST_CLUSTER/local" && exec "$@"' "$@"
END
chmod +x "$root/bin/on-host"
export PATH=$root/bin:$PATH:/usr/sbin

# Ray asks cloud metadata addresses who it is, unless it finds this file.
export HOME=$root/home RAY_TMPDIR=$root RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
echo 'max_workers: 0' >"$HOME/ray_bootstrap_config.yaml"
unset RAY_ADDRESS {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY

export SLURM_CONF=$root/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=2
SlurmdParameters=config_overrides
MessageTimeout=60
TmpFS=$root/local
StateSaveLocation=$root/state
SlurmctldLogFile=$root/slurmctld.log
SlurmdSpoolDir=$root/spool.%n
SlurmdPidFile=/run/slurmd.%n.pid
SlurmdLogFile=$root/slurmd.%n.log
NodeName=node[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES
END
echo CgroupPlugin=cgroup/v1 >"$root/cgroup.conf" # never used, but slurmd would look for one
mkdir -m 755 /run/munge
mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
slurmctld
for node in node1 node2; do
    on-host $node slurmd -N $node || { cat "$root/slurmd.$node.log" && exit 1; }
done

"$@" # not by exec: as the namespace's first process, this shell reaps the daemons' orphans
exit

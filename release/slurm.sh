#!/usr/bin/env bash
# Runs a command beside a real Slurm of one node, in a network namespace that ends with it: slurm.sh srun -n2 hostname
# It needs root, and Debian's slurmctld, slurmd, slurm-client and iproute2.
set -euo pipefail

if [[ ${1:-} != --inside ]]; then
    for program in slurmctld slurmd sbatch ip; do
        command -v $program >/dev/null || { echo "$program is missing: see the top of $0." >&2; exit 2; }
    done
    exec unshare --net "$0" --inside "$@"
fi
shift

# Slurm looks addresses up only if an interface has one besides the loopback's.
ip link set lo up
ip link add near type veth peer name far
ip address add 192.0.2.1/32 dev near
ip link set near up

state=$(mktemp -d)
export SLURM_CONF=$state/slurm.conf
# Any device file can stand for a GPU. A requeued job waits until its credential has expired.
echo 'Name=gpu File=/dev/tty[1-2]' >"$state/gres.conf"
cat >"$SLURM_CONF" <<CONFIG
ClusterName=dualtrain
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
SlurmdUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation=$state
SlurmdSpoolDir=$state
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
CONFIG

slurmctld -D >"$state/slurmctld.log" 2>&1 &
daemons=($!)
slurmd -D -N localhost >"$state/slurmd.log" 2>&1 &
daemons+=($!)
clean_up() {
    scancel --partition=all || true
    for _ in {1..40}; do [[ -n $(squeue --noheader) ]] || break; sleep 1; done
    kill "${daemons[@]}" || true
    wait
    rm -rf "$state"
}
trap clean_up EXIT

until [[ $(sinfo --noheader --format=%T 2>/dev/null) == idle ]]; do
    [[ $SECONDS -lt 60 ]] || { tail "$state"/*.log >&2; exit 1; }
    sleep 1
done
"$@"

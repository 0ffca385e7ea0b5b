#!/usr/bin/env bash
# `dualtrain train` on every core of a TPU: on this VM, or through gcloud on all workers. See docs/tpu.md.
# It keeps to bash 3.2, since the machine that drives a pod may be a Mac.
set -euo pipefail

usage() {
    cat <<EOF
Usage: $0 [OPTIONS] RECIPE [KEY=VALUE ...] [--plugin FILE]

Trains on every TPU core of this VM. PYTHON names the interpreter that has torch-xla (python3).
To rehearse without a TPU, set PJRT_DEVICE=CPU CPU_NUM_DEVICES=8.

  --dry-run          Print the commands, and run none.
  --tpu NAME         Train on all workers of this TPU instead, through gcloud.

With --tpu:
  --zone ZONE        Where the TPU is. By default gcloud's own setting.
  --project PROJECT  Whose it is. By default gcloud's own setting.
  --copy PATH        Copy a file or folder into each worker's home before each start. Repeatable.
  --setup COMMAND    Then run this shell command in each worker's home.
  --dir FOLDER       Train in this folder of the workers, where RECIPE is looked for (their home).
  --create FLAG      A flag of 'gcloud compute tpus tpu-vm create'. Repeatable. With any, a TPU that is
                     missing is created, and one that was preempted is deleted and created again.
  --internal-ip      Reach the workers by their internal addresses.
  --ssh-key-file KEY, --ssh-flag FLAG, --scp-flag FLAG
                     Passed on to gcloud. The flags are repeatable.
  --restarts N       Start again at most N times after a preemption or a lost connection (10).
  --wait MINUTES     Wait this long for the TPU to be ready, before each start (360).
EOF
}

say() { echo "tpu.sh: $*" >&2; }
refuse() { say "$*"; exit 2; }
fail() { say "$*"; exit 1; }

# Words as one line that a shell splits into the same words.
quoted() {
    local word line='' quote="'\\''"
    for word in "$@"; do
        [[ $word =~ ^[A-Za-z0-9_@%+=:,./-]+$ ]] || word="'${word//\'/$quote}'"
        line="$line $word"
    done
    printf '%s' "${line# }"
}

dry_run='' tpu='' setup='' dir=. restarts=10 wait_minutes=360 remote_option=''
arguments=() place=(--quiet) copies=() create_flags=() ssh_flags=() scp_flags=()
key=~/.ssh/google_compute_engine
while [[ $# -gt 0 ]]; do
    option=${1%%=*}
    case $option in
        -h | --help) usage; exit 0 ;;
        --dry-run) dry_run=1; shift; continue ;;
        --internal-ip) ssh_flags+=("$1") scp_flags+=("$1") remote_option=$1; shift; continue ;;
        --tpu) ;;
        --ssh-key-file | --ssh-flag | --scp-flag) remote_option=$option ;;
        --zone | --project | --copy | --setup | --dir | --create | --restarts | --wait) remote_option=$option ;;
        *) arguments+=("$1"); shift; continue ;;
    esac
    if [[ $1 == *=* ]]; then value=${1#*=}; else value=${2:-}; shift; fi
    [[ -n $value ]] || refuse "$option needs a value."
    shift
    case $option in
        --tpu) tpu=$value ;;
        --zone | --project) place+=("$option=$value") ;;
        --copy) copies+=("$value"); [[ -e $value ]] || refuse "--copy: $value does not exist." ;;
        --ssh-key-file) key=${value/#\~/${HOME:-}}; ssh_flags+=("$option=$key") scp_flags+=("$option=$key") ;;
        --ssh-flag) ssh_flags+=("$option=$value") ;;
        --scp-flag) scp_flags+=("$option=$value") ;;
        --setup) setup=$value ;;
        --dir) dir=$value ;;
        --create) create_flags+=("$value") ;;
        --restarts | --wait)
            [[ $value =~ ^[0-9]+$ ]] || refuse "$option takes a whole number, not $value."
            if [[ $option == --wait ]]; then wait_minutes=$((10#$value)); else restarts=$((10#$value)); fi ;;
    esac
done
[[ ${#arguments[@]} -gt 0 ]] || { usage >&2; exit 2; }
train=("${PYTHON:-python3}" -m dualtrain train "${arguments[@]}" hardware.backend=xla)

if [[ -z $tpu ]]; then
    [[ -z $remote_option ]] || refuse "$remote_option needs --tpu NAME."
    [[ -z $dry_run ]] || { quoted "${train[@]}"; echo; exit 0; }
    exec "${train[@]}"
fi

poll_seconds=${DUALTRAIN_POLL_SECONDS:-30}
readonly LOST=255 # ssh's own status for a broken connection.
readonly FAILED='dualtrain ended on a worker with status'
readonly ENDED='gcloud ended with status'

# A preempted worker may never close its connection. ssh then gives up after two minutes of silence.
for setting in ServerAliveInterval=30 ServerAliveCountMax=4; do
    ssh_flags+=("--ssh-flag=-o$setting") scp_flags+=("--scp-flag=-o$setting")
done

# The checks below find what would fail only once the TPU costs money.
check_python() {
    local flags=" ${create_flags[*]} " remedy='Let --setup install a newer one and name it in PYTHON: see docs/tpu.md.'
    local old=' --version[= ]tpu-vm-(base|v4-base|pt-1)' usual=' --version[= ](tpu-ubuntu2204-|v2-alpha-tpu)'
    local takes_libtpu='\[([a-z0-9]+,)*tpu[],]'
    [[ ${train[0]} =~ ^(/usr/bin/)?python(3|3\.10)?$ && ! $setup =~ python3\.1[1-9]|conda ]] || return 0
    [[ ! $flags =~ $old ]] || refuse "That --version has Python 3.8, which is too old for dualtrain. $remedy"
    if [[ $flags =~ $usual && $setup =~ $takes_libtpu && $setup != *=2.8* ]]; then
        refuse "That --version has Python 3.10, and the libtpu of torch-xla 2.9 needs 3.11. $remedy"
    fi
}

# The recipe may exist only on the workers, so this can only warn.
check_run_folder() {
    [[ " ${create_flags[*]} " =~ \ --(spot|preemptible)\  && " ${arguments[*]}" != *\ run.dir=*://* ]] || return 0
    ! grep -qsE '\bdir: *\S+://' -- "${arguments[0]}" || return 0
    local warning='Unless run.dir is in a bucket, each preemption starts the run again from step 0.'
    if [[ -n $dry_run ]]; then echo "# $warning"; else say "$warning"; fi
}

# gcloud refuses to reach several workers if an agent holds keys, but not its own.
check_agent() {
    local held fingerprint='no key' one_worker=' --accelerator-type[= ][a-z0-9]+-[148] '
    [[ ! " ${create_flags[*]} " =~ $one_worker ]] && held=$(ssh-add -l 2>/dev/null) || return 0
    [[ ! -e $key ]] || fingerprint=$(ssh-keygen -lf "$key" | cut -d ' ' -f 2) || return 0
    [[ $held != *"$fingerprint"* ]] || return 0
    local make=''
    [[ -e $key ]] || make="ssh-keygen -f $(quoted "$key") && "
    refuse "Your ssh agent lacks gcloud's key, so gcloud would not connect. Run: ${make}ssh-add $(quoted "$key")"
}

if [[ ${#create_flags[@]} -gt 0 ]]; then
    check_python
    check_run_folder
    [[ -n $dry_run ]] || check_agent
fi

tpu_vm() {
    local command=(gcloud compute tpus tpu-vm "$@" "${place[@]}")
    if [[ -n $dry_run ]]; then quoted "${command[@]}"; echo; else "${command[@]}" </dev/null; fi
}

on_workers() { tpu_vm ssh "$tpu" --worker=all "${ssh_flags[@]}" "--command=$1"; }

# The TPU's state, MISSING, or UNREACHABLE if gcloud can't tell.
tpu_state() {
    if ! tpu_vm describe "$tpu" '--format=value(state)' 2>"$scratch/error"; then
        if grep -q NOT_FOUND "$scratch/error"; then echo MISSING; else cat "$scratch/error" >&2; echo UNREACHABLE; fi
    fi
}

# A TPU that somebody stopped or deleted is left so: only a preempted one is replaced.
await_tpu() {
    local state may_create=$1 deadline=$((SECONDS + 60 * wait_minutes))
    while [[ ! -e $scratch/interrupted ]]; do
        state=$(tpu_state)
        case $state in
            READY) return ;;
            PREEMPTED | TERMINATED)
                [[ ${#create_flags[@]} -gt 0 ]] || fail "$tpu is $state. Create it again, or let --create do so."
                say "$tpu is $state: deleting it, to create it again."
                may_create=1
                tpu_vm delete "$tpu" || true ;;
            MISSING)
                [[ -n $may_create && ${#create_flags[@]} -gt 0 ]] || fail "$tpu does not exist."
                tpu_vm create "$tpu" "${create_flags[@]}" && continue
                # Once these flags have worked, a refusal means that the zone is full.
                [[ $attempt -gt 0 ]] || fail "$tpu could not be created." ;;
            STOPPED) fail "$tpu is stopped. Start it with: gcloud compute tpus tpu-vm start $tpu" ;;
            UNREACHABLE) [[ $attempt -gt 0 ]] || fail "gcloud can't describe $tpu." ;;
            *) say "$tpu is $state: waiting." ;;
        esac
        [[ $SECONDS -le $deadline ]] || fail "$tpu was not ready within $wait_minutes minutes."
        sleep "$poll_seconds" || true
    done
    exit 130
}

# The state lags behind a shutdown, so it is watched for a while.
went_down() {
    local look
    for look in 1 2 3 4; do
        [[ $look == 1 ]] || sleep "$poll_seconds" || true
        [[ ! -e $scratch/interrupted ]] || return 1
        [[ $(tpu_state) == READY ]] || return 0
    done
    return 1
}

prepare_workers() {
    if [[ ${#copies[@]} -gt 0 ]]; then
        tpu_vm scp --recurse "${copies[@]}" "$tpu:" --worker=all "${scp_flags[@]}" || return
    fi
    if [[ -n $setup ]]; then on_workers "$setup"; fi
}

# The two scripts below run on the workers. gcloud repeats a command whose connection broke, which would start
# a second trainer beside the first: the pid file tells the repetition.
training_script() {
    cat <<EOF
if [ -e $pid_file ]; then status=$LOST
elif cd $(quoted "$dir"); then $(quoted "${train[@]}") & echo \$! >$pid_file; wait \$!; status=\$?
else status=2; fi
[ \$status = 0 ] || echo "$FAILED \$status"
EOF
}

# Ask the trainer to save and stop, and kill it after $1 seconds. One that has not started yet never will.
stopping_script() {
    cat <<EOF
touch $pid_file; pid=\$(cat $pid_file); left=$1
running() { [ -n "\$pid" ] && grep -qas dualtrain "/proc/\$pid/cmdline"; }
running && kill -TERM "\$pid"
while running && [ \$left -gt 0 ]; do sleep 1; left=\$((left - 1)); done
running && kill -KILL "\$pid"; true
EOF
}

stop_workers() { on_workers "$(stopping_script "$1")" >/dev/null 2>&1 || true; }

# Show the workers' output, and note how they end. After one failure the others would wait in a collective for
# ever, and gcloud for them.
relay() {
    local line
    while IFS= read -r line; do
        case $line in
            *"$ENDED "*) [[ -e $scratch/status ]] || echo "${line##* }" >"$scratch/status"; continue ;;
            *"$FAILED "*)
                if [[ ! -e $scratch/status ]]; then
                    echo "${line##* }" >"$scratch/status"
                    stop_workers "$poll_seconds" &
                fi ;;
            *'Stopped at step '*' (signal)'*) touch "$scratch/signalled" ;;
        esac
        printf '%s\n' "$line"
    done
    wait
}

train_on_workers() {
    rm -f "$scratch/status" "$scratch/signalled"
    (
        trap '' INT TERM # The connections must outlive a Ctrl-C, or the trainers lose their output before they save.
        { on_workers "$(training_script)" && echo "$ENDED 0" || echo "$ENDED $?"; } 2>&1 | relay
    ) &
    local session=$! asked=''
    while kill -0 $session 2>/dev/null; do
        if [[ -e $scratch/interrupted && -z $asked ]]; then
            asked=1
            say "Asking the workers to save and stop. Ctrl-C again leaves without waiting for them."
            stop_workers 600 &
        fi
        wait $session || true
    done
    return "$(cat "$scratch/status")"
}

name_attempt() { pid_file="\"\${TMPDIR:-/tmp}/dualtrain-$(date +%s)-$$-$attempt.pid\""; }

attempt=0
if [[ -n $dry_run ]]; then
    if [[ ${#create_flags[@]} -gt 0 ]]; then
        echo "# If it was preempted:"
        tpu_vm delete "$tpu"
        echo "# Then, or if it is missing:"
        tpu_vm create "$tpu" "${create_flags[@]}"
    fi
    echo "# At each start:"
    name_attempt
    prepare_workers
    on_workers "$(training_script)"
    exit 0
fi

command -v gcloud >/dev/null || refuse "--tpu needs gcloud, which is not on the PATH."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap '[[ ! -e $scratch/interrupted ]] || exit 130; touch "$scratch/interrupted"' INT TERM

await_tpu 1
while true; do
    name_attempt
    status=0
    prepare_workers || status=$?
    [[ ! -e $scratch/interrupted ]] || exit 130
    if [[ $status == 0 ]]; then train_on_workers || status=$?; fi
    # A preemption's SIGTERM makes the trainer save and exit with 0, so that status alone does not mean the end.
    if [[ -e $scratch/interrupted || $status == 2 || ($status == 0 && ! -e $scratch/signalled) ]]; then exit $status; fi
    [[ $status == "$LOST" ]] || { say "Checking whether $tpu was preempted."; went_down; } || exit $status
    [[ $attempt -lt $restarts ]] || fail "Lost $tpu, and the $restarts restarts are used up. The same command resumes."
    attempt=$((attempt + 1))
    say "Lost $tpu. Restart $attempt of $restarts."
    await_tpu ''
    stop_workers "$poll_seconds" # A trainer that outlived its connection still holds the chips.
done

#!/usr/bin/env bash
# An HTCondor pool of this one node, from the distribution's packages or from /opt/htcondor.
# Parameters that tests vary go in /etc/condor/config.d/99-site.
set -euo pipefail

mkdir -p /etc/condor/config.d
if [[ -d /opt/htcondor ]]; then
    id condor &>/dev/null || useradd --system condor
    install -d -o condor /var/{log,lock,spool,run}/condor /var/lib/condor/execute
    ln -sf /opt/htcondor/{bin,sbin}/* /usr/local/bin/
    find /etc/condor/config.d -type f ! -name 99-nrao-job.conf -delete
    cat >/etc/condor/condor_config <<'CONF'
RELEASE_DIR = /opt/htcondor
LOCAL_DIR = /var
LOCAL_CONFIG_DIR = /etc/condor/config.d
RUN = /var/run/condor
LOG = /var/log/condor
LOCK = /var/lock/condor
SPOOL = /var/spool/condor
EXECUTE = /var/lib/condor/execute
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
CONDOR_HOST = 127.0.0.1
NETWORK_INTERFACE = 127.0.0.1
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = condor@*
ALLOW_NEGOTIATOR = condor@*
ALLOW_ADMINISTRATOR = root@* condor@*
CONF
    cat >/etc/systemd/system/condor.service <<UNIT
[Service]
ExecStart=/opt/htcondor/sbin/condor_master -f
Delegate=true
DelegateSubgroup=leaf
KillMode=mixed
KillSignal=SIGQUIT
TasksMax=infinity
[Install]
WantedBy=multi-user.target
UNIT
    systemctl daemon-reload
fi

# HTCondor reads the stub GPUs' device numbers from where NVIDIA's driver would list them.
[[ -e /dev/nvidiactl ]] || mknod -m 666 /dev/nvidiactl c 195 255
mountpoint -q /proc/driver || mount -t tmpfs none /proc/driver
echo 'DetectedGPUs="GPU-00000000, GPU-00000001"' >/etc/condor/stub-gpus
for gpu in 0 1; do
    echo "GPU_0000000$gpu=[ id=\"GPU-0000000$gpu\"; DeviceUuid=\"0000000$gpu\"; ]" \
        >>/etc/condor/stub-gpus
    mkdir -p /proc/driver/nvidia/gpus/$gpu
    printf 'Model: stub\nGPU UUID: GPU-0000000%s\nDevice Minor: %s\n' $gpu $gpu \
        >/proc/driver/nvidia/gpus/$gpu/information
done

cat >/etc/condor/config.d/50-lab <<'CONF'
MACHINE_RESOURCE_INVENTORY_GPUs = /bin/cat /etc/condor/stub-gpus
ENVIRONMENT_FOR_AssignedGPUs = CUDA_VISIBLE_DEVICES
ASSIGN_CPU_AFFINITY = true
MEMORY = 8000
MODIFY_REQUEST_EXPR_REQUESTMEMORY = RequestMemory

# Short matchmaking intervals, and no optional background work.
NEGOTIATOR_INTERVAL = 4
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
SCHEDD_INTERVAL = 10
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 10
STARTER_UPDATE_INTERVAL = 5
SHADOW_QUEUE_UPDATE_INTERVAL = 5
RUNBENCHMARKS = false
CLAIM_WORKLIFE = 0
ENABLE_URL_TRANSFERS = false
JAVA =
SINGULARITY =
CONF
systemctl enable --quiet condor
systemctl restart condor

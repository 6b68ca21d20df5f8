#!/bin/bash
# A stub of the Docker client, with what HTCondor needs to start a job. Like the real one, it stays
# attached as the starter's child while the job's processes are elsewhere.
case $1 in
-v | --version) echo 'Docker version 26.1.5, build 0' ;;
create) echo 0123456789abcdef ;;
inspect)
    [[ $* != *Architecture* ]] || exec echo amd64
    printf '%s\n' 'ContainerId="0123456789abcdef"' Pid=1 'Name="job"' Running=true ExitCode=0 \
        'StartedAt=""' 'FinishedAt=""' 'DockerError=""' 'OOMKilled="false"'
    ;;
image) echo amd64 ;;
start) until [[ -e /tmp/${*: -1} ]]; do sleep 1; done ;;
kill | stop) touch "/tmp/${*: -1}" ;;
esac

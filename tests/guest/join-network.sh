#!/bin/bash
# Configures the point-to-point network between two guests. Usage: join-network.sh node|peer
set -eu

host_number=$([[ $1 == node ]] && echo 1 || echo 2)
interface=$(ip -brief link | awk '/52:54:00:00:77/ { print $1 }')
ip address replace "192.168.77.$host_number/24" dev "$interface"
ip link set "$interface" up
hostname "$1"
printf '127.0.0.1 localhost\n192.168.77.1 node\n192.168.77.2 peer\n' >/etc/hosts

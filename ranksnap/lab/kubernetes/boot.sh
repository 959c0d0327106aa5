#!/bin/sh
# boot.sh NAME FOLDER LAYERS [SOURCE TARGET OPTIONS]...: PID 1 of a node's new namespaces.
# It makes the node's root of LAYERS, mounts each SOURCE there, and becomes systemd.
set -eu
umask 022
echo "$1" > /proc/sys/kernel/hostname
cd "$2"
mount -t overlay -o "lowerdir=$3,upperdir=upper,workdir=work" node root
shift 3
cd root

mount -t proc proc proc
mount -t sysfs sysfs sys
mount -o remount,bind,ro sys
mount -t tmpfs -o mode=755 cgroups sys/fs/cgroup
mount -t tmpfs -o mode=755 dev dev
mkdir dev/pts dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
for device in null zero full random urandom tty; do cp -a "/dev/$device" dev; done
ln -s pts/ptmx dev/ptmx
ln -s null dev/kmsg

# Of the sysctls, only those of the network are the node's own. The rest are the machine's, and so read-only.
# The kubelet demands certain values of some, and is shown plain files that hold them.
mount --bind proc/sys/net proc/sys/net
mount --rbind proc/sys proc/sys
mount -o remount,bind,ro proc/sys
for sysctl in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    name=${sysctl%=*}
    echo "${sysctl#*=}" > "../sysctl-${name##*/}"
    [ ! -e "proc/sys/$name" ] || mount --bind -o ro "../sysctl-${name##*/}" "proc/sys/$name"
done
echo 1 > proc/sys/net/ipv4/ip_forward

while [ $# -gt 0 ]; do
    mkdir -p ".$2"
    mount --bind -o "$3" "$1" ".$2"
    shift 3
done
for joint in sys/fs/cgroup/*,*; do
    [ ! -d "$joint" ] || for controller in $(echo "${joint##*/}" | tr , ' '); do
        ln -s "${joint##*/}" "sys/fs/cgroup/$controller"
    done
done

pivot_root . .
PATH=/usr/sbin:/usr/bin
hash -r
umount --lazy .
cd /
mount --make-rshared /
# Without the first of these capabilities, nothing on the node can load a module.
exec setpriv --bounding-set=-sys_module,-sys_rawio,-syslog env -i container=ranksnap-lab \
    /usr/lib/systemd/systemd --unit=node.target --log-target=null --show-status=no

#!/busybox sh
# A guest's first process: mounts its disk and the lab's folder, and goes on with boot.sh from there.
set -e
/busybox mount -t devtmpfs dev /dev
for module in /modules/*.ko; do /busybox insmod "$module" || true; done
/busybox mount -t ext4 -o noatime,nobarrier /dev/vda /disk
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,ro lab /disk/lab
/busybox mount --move /dev /disk/dev
exec /busybox switch_root /disk /bin/sh /lab/boot.sh

#!/bin/busybox sh
# The first process of the machine that scripts/nfs.sh starts. It exports the machine's disk over NFS
# on loopback, and runs /command among the host's files.
set -e
/bin/busybox --install -s /bin
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
trap 'poweroff -f' EXIT

mkdir /proc /host
mount -t proc none /proc
for module in $(cat /modules); do
    modprobe "$module"
done
ip link set lo up
hostname localhost

mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=1048576,cache=loose host /host
mount -t proc none /host/proc
mount -t sysfs none /host/sys
mount -t devtmpfs none /host/dev
mkdir /host/dev/shm
for folder in run var/lib dev/shm; do
    mount -t tmpfs none "/host/$folder"
done
mkdir /host/run/tmp /host/run/export /host/run/nfs /host/var/lib/nfs
mount -t ext4 /host/dev/vda /host/run/export
mount -t nfsd none /host/proc/fs/nfsd
cp /bin/exportfs /bin/rpc.* /lib/libwrap.so.0 /command /host/run/nfs
touch /host/var/lib/nfs/etab

# Without a short grace period, the first file could be made only after 90 s.
chroot /host env LD_LIBRARY_PATH=/run/nfs sh -ec '
    /run/nfs/exportfs -i -o rw,no_root_squash,no_subtree_check,fsid=0 127.0.0.1:/run/export
    /run/nfs/rpc.mountd -N 2 -N 3
    /run/nfs/rpc.nfsd -N 3 -G 10 -H 127.0.0.1 4'

status=0
chroot /host env HOME=/run/tmp TMPDIR=/run/tmp CKPTD_TEST_NFS_EXPORT=/run/export \
    bash /run/nfs/command || status=$?
echo "The command ended with status $status"

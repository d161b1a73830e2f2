#!/bin/bash
# Boots Debian 12 in an emulated machine with no network, installs the package there, and tries the
# units under its systemd. Nothing is installed here. It is too slow for CI.
#
#     tests/system/systemd/boot.sh PACKAGE.deb FOLDER [CASE...]
#
# FOLDER keeps the guest's files for the next time, and its console's output. It needs root,
# debootstrap, qemu-system-x86, e2fsprogs and a C compiler. guest.sh has the cases.
set -euo pipefail

if (($# < 2)); then
    echo "Usage: $0 PACKAGE.deb FOLDER [CASE...]" >&2
    exit 2
fi
package=$1
folder=$(realpath -m "$2")
shift 2
here=$(dirname "$(realpath "$0")")
root=$folder/root

mkdir -p "$folder"
if [[ ! -e $root/vmlinuz || -e $root/debootstrap ]]; then
    debootstrap --variant=minbase \
        --include=systemd,systemd-sysv,udev,dbus,libpam-systemd,linux-image-cloud-amd64,libuv1,libcjson1,socat,jq,procps \
        bookworm "$root"
fi

scratch=$(mktemp -d "$folder/scratch.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
dpkg-deb -x "$package" "$scratch/files"
mkdir -p "$root/trial"
cc -O2 -I"$scratch/files/usr/include" "$here/saver.c" -o "$root/trial/saver" \
    "$(find "$scratch/files" -name libckptd.so)"
cp "$package" "$root/trial/ckptd.deb"
cp "$here/guest.sh" "$root/trial"
cat >"$root/etc/systemd/system/trial.service" <<EOF
[Unit]
Requires=multi-user.target
After=multi-user.target

[Service]
ExecStart=/bin/bash /trial/guest.sh $*
ExecStopPost=/bin/systemctl --no-block poweroff
StandardOutput=file:/dev/ttyS1
EOF
mke2fs -q -t ext4 -d "$root" "$scratch/root.img" 2G >/dev/null
mke2fs -q -t ext4 "$scratch/home.img" 1G >/dev/null

timeout 1500 qemu-system-x86_64 -accel tcg -smp 2 -m 1536 -nic none -display none -no-reboot \
    -kernel "$root/vmlinuz" -initrd "$root/initrd.img" \
    -append "root=/dev/vda rw console=ttyS0 panic=-1 quiet systemd.unit=trial.service" \
    -drive "file=$scratch/root.img,format=raw,if=virtio,cache=unsafe" \
    -drive "file=$scratch/home.img,format=raw,if=virtio,cache=unsafe" \
    -serial "file:$folder/console.log" -serial stdio </dev/null | tee "$folder/trial.log"
grep -q '^all cases passed' "$folder/trial.log"

# The guest was shut down with a save that only the daemon had.
debugfs -R "rdump /alice/shutdown $scratch" "$scratch/home.img" 2>/dev/null
"$scratch/files/usr/bin/ckptctl" verify "$scratch/shutdown" --step 2
echo "ok shutdown"

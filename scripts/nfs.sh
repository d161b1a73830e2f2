# Part of ./run: `./run test nfs`. It runs the tests of two nodes on two mounts of Linux's NFS server.
#
# Server and clients live in an emulated machine, which needs no root and no NFS on this one. It has
# no network card, sees this machine's files read-only, and exports a disk image of its own.

nfs_parts=$cache/nfs
nfs_modules=(virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4 nfsd nfsv4)

# Prints why the machine cannot be made, if it cannot.
nfs_obstacle() {
    if [[ $(uname -m) != x86_64 ]]; then
        echo "its machine is an x86-64 one, and runs this one's programs"
    elif ! have apt-get || ! apt-cache show linux-image-amd64 &>/dev/null; then
        echo "it takes its kernel from Debian's package linux-image-amd64"
    fi
}

# Installing these packages would change how this machine boots, and start servers.
unpack_nfs_parts() {
    local kernel package
    kernel=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
    apt-get download -qq "$kernel" busybox-static nfs-kernel-server libwrap0
    for package in *.deb; do
        dpkg-deb --extract "$package" all
    done
    local busybox modules version module path
    busybox=$PWD/$(find all -type f -name busybox -path '*bin/*')
    modules=$(find all -type d -path '*/lib/modules/*' -prune)
    version=${modules##*/}
    mkdir -p parts/initrd/{bin,lib/modules/"$version"}
    "$busybox" depmod -b "${modules%/lib/modules/*}" "$version"
    cp "$modules/modules.dep" "parts/initrd/lib/modules/$version"
    for module in "${nfs_modules[@]}"; do
        for path in $(grep -E "^[^:]*/$module\.ko[^:]*:" "$modules/modules.dep" | tr -d :); do
            install -D -m 644 "$modules/$path" "parts/initrd/lib/modules/$version/$path"
        done
    done
    cp "$busybox" all/usr/sbin/{exportfs,rpc.mountd,rpc.nfsd} parts/initrd/bin
    cp all/usr/lib/*/libwrap.so.0 parts/initrd/lib
    cp all/boot/vmlinuz-* parts/vmlinuz
}

need_nfs_machine() {
    [[ -z $(nfs_obstacle) ]] || return 0
    want qemu-system-x86 have qemu-system-x86_64
    want e2fsprogs have_admin mkfs.ext4
    want netbase test -e /etc/services
    want libtirpc-common test -e /etc/netconfig
    install_missing
    [[ ! -e $nfs_parts ]] || return 0
    say "Unpacking a kernel and an NFS server into $nfs_parts"
    mkdir -p "$cache"
    local folder
    folder=$(mktemp -d "$nfs_parts.XXXXXX")
    (cd "$folder" && unpack_nfs_parts) >&2
    mv "$folder/parts" "$nfs_parts"
    rm -rf "$folder"
}

# in_nfs_machine COMMAND...: runs it there in this folder, and fails if it does.
in_nfs_machine() {
    local initrd=$scratch/initrd disk=$scratch/export.img
    cp -r "$nfs_parts/initrd" "$initrd"
    install tests/system/nfs/init.sh "$initrd/init"
    echo "${nfs_modules[*]}" >"$initrd/modules"
    echo "cd ${PWD@Q} && exec ${*@Q}" >"$initrd/command"
    (cd "$initrd" && find . | bin/busybox cpio -o -H newc 2>/dev/null) >"$initrd.cpio"
    truncate -s 512M "$disk"
    PATH=$PATH:/usr/sbin:/sbin mkfs.ext4 -q "$disk"
    timeout --foreground 1800 qemu-system-x86_64 -nodefaults -no-reboot -display none -nic none \
        -accel tcg -cpu max -smp 2 -m 3G -serial stdio \
        -kernel "$nfs_parts/vmlinuz" -initrd "$initrd.cpio" \
        -append "console=ttyS0 loglevel=1 panic=-1 mitigations=off" \
        -drive "file=$disk,format=raw,if=virtio,cache=unsafe" \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
        </dev/null | tee "$scratch/nfs-console"
    grep -q '^The command ended with status 0' "$scratch/nfs-console"
}

test_nfs() {
    local obstacle
    obstacle=$(nfs_obstacle)
    if [[ -n $obstacle ]]; then
        skip "nfs: $obstacle"
        return
    fi
    # Under emulation, importing pytest's other plug-ins takes a minute.
    in_nfs_machine env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$venv/bin/pytest" -p xdist -p timeout \
        -p no:cacheprovider --color=no -v -k "$filter" \
        tests/integration/python/filesystems/test_two_nodes.py
    sed -n 's/\r$//; s/^SKIPPED /nfs: /p' "$scratch/nfs-console" >>"$scratch/skips"
}

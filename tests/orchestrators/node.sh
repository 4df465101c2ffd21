# Runs a command on a node of its own. Its parent has made the namespaces, and joined new cgroups.
set -eu
ip link set lo up
for directory in /run /var/lib /var/log /dev/shm /usr/local/bin; do mount -t tmpfs -o mode=755 tmpfs $directory; done
mkdir /run/etc /run/etc-work
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work overlay /etc
rm -rf /etc/casemate /etc/cni /etc/containerd
# A copy, since a user other than root may not be able to reach the build.
cp "$CASEMATE_TEST_PROGRAM" "$CASEMATE_TEST_PROGRAM-oci" /usr/local/bin

# Mounted anew, the hierarchies start at the node's own cgroups.
hierarchies=$(grep -E '^[^ ]+ /sys/fs/cgroup[^ ]* cgroup' /proc/self/mounts)
umount --recursive --lazy /sys/fs/cgroup
mount -t tmpfs tmpfs /sys/fs/cgroup
echo "$hierarchies" | while read -r _ directory type options _; do
    mkdir -p "$directory"
    if [ "$type" = cgroup2 ]; then options=rw; fi
    mount -t "$type" -o "$options" "$type" "$directory"
done
# On version 2, a group that holds processes cannot be divided.
if [ -e /sys/fs/cgroup/cgroup.procs ]; then
    mkdir /sys/fs/cgroup/init
    echo $$ >/sys/fs/cgroup/init/cgroup.procs
fi

# A kubelet sets these, and they are the whole host's. The shell stays, to reap orphans.
exec unshare --pid --kill-child --mount-proc sh -euc '
for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    copy=/run/$(basename $name)
    cat /proc/sys/$name >"$copy"
    mount --bind "$copy" /proc/sys/$name
done
"$@"
exit' node "$@"

#!/usr/bin/env bash
# Usage: benchmarks/namespaces.sh COMMAND...
# Runs two ranks of COMMAND as if on two machines: in two network namespaces, over TCP. It needs root.
set -euo pipefail

name=stagecraft$$
agent=$(mktemp)
trap 'ip netns delete $name-1; ip netns delete $name-2; rm "$agent"' EXIT
ip netns add $name-1
ip netns add $name-2
ip link add link1 netns $name-1 type veth peer name link2 netns $name-2
for side in 1 2; do
  ip -n $name-$side address add 192.0.2.$side/24 dev link$side
  ip -n $name-$side link set link$side up
  ip -n $name-$side link set lo up
done

# In place of ssh. Another host name keeps MPI from using shared memory.
cat >"$agent" <<END
#!/bin/sh
shift
exec ip netns exec $name-2 unshare --uts sh -c "hostname second && \$*"
END
chmod +x "$agent"

ip netns exec $name-1 mpirun --allow-run-as-root --bind-to none --host 192.0.2.1,192.0.2.2 \
  --mca plm_rsh_agent "$agent" --mca pml ob1 --mca btl tcp,self "$@"
echo "bytes over the link: $(ip netns exec $name-1 cat /sys/class/net/link1/statistics/tx_bytes) sent" >&2

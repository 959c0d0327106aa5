# Makes sure that the agent runs, on the current code, and prints its pid. $1 is the time.
set -eu
agent() { start-stop-daemon --quiet --pidfile /run/agent.pid "$@"; }

# The emulated clock is only set to the second, and traces compare times between nodes.
[ -e /run/agent.pid ] || date --set "@$1" > /dev/null

changed=$(sh /lab/unpack.sh)
[ -z "$changed" ] || agent --stop --oknodo --name ranksnap --retry TERM/10/KILL/10

if ! agent --status --name ranksnap; then
    rm -f "$RANKSNAP_NODE_DIR/agent.sock"
    agent --start --name ranksnap --background --make-pidfile --output "/logs/$RANKSNAP_NODE-agent.log" \
        --startas /usr/local/bin/ranksnap -- agent
fi
read -r pid < /run/agent.pid
# Only bash's built-ins: under emulation, starting `sleep` would take half the CPU from the agent.
until [ -S "$RANKSNAP_NODE_DIR/agent.sock" ]; do
    [ -e "/proc/$pid" ]
    read -rt 0.2 <> /dev/ptmx || true
done
echo "$pid"

"""What holds on every kind of node. A test file inherits this, and supplies the fixture `nodes`."""

import signal

CONNECT = """
import socket
with socket.create_server(("", 0)) as server:
    print(server.getsockname()[1], flush=True)
    print(server.accept()[1][0])
"""


class NodeContract:
    def test_exec_passes_on_words_streams_and_the_exit_code(self, nodes):
        script = 'cat; printf "[%s]" "$@" >&2; exit 7'
        text = "a line\n" * 50_000
        result = nodes.exec(
            "n1", "sh", "-c", script, "sh", "two words", "$HOME", "--json", check=False, stdin=text
        )
        assert (result.code, result.stdout, result.stderr) == (7, text, "[two words][$HOME][--json]")

    def test_a_command_that_does_not_exist_gives_127(self, nodes):
        result = nodes.exec("n1", "no-such-command", check=False)
        assert (result.code, "not found" in result.stderr) == (127, True)

    def test_a_signal_reaches_the_command(self, nodes):
        script = "trap 'kill $!; exit 9' TERM; sleep 600 & echo ready; wait"
        with nodes.spawn("lab", "exec", "n1", "--", "sh", "-c", script) as command:
            assert command.stdout.readline() == "ready\n"
            command.send_signal(signal.SIGTERM)
            assert command.wait(60) == 9

    def test_nodes_reach_each_other_by_name(self, nodes):
        with nodes.spawn("lab", "exec", "n1", "--", "python3", "-c", CONNECT) as server:
            port = int(server.stdout.readline())
            assert nodes.exec("n2", "bash", "-c", f"hostname; : >/dev/tcp/n1/{port}").stdout == "n2\n"
            assert server.stdout.readline().strip() == nodes.state["nodes"][1]["address"]

    def test_the_share_is_the_working_folder_that_the_caller_had(self, nodes):
        nodes.exec("n1", "sh", "-c", "echo from n1 > greeting", cwd=nodes.share)
        assert (nodes.share / "greeting").read_text() == "from n1\n"
        assert nodes.exec("n2", "sh", "-c", 'cat "$RANKSNAP_HOME/share/greeting"').stdout == "from n1\n"

    def test_ranksnap_on_a_node_reaches_the_server(self, nodes):
        assert nodes.exec("n2", "ranksnap", "ls", "--json").json is not None

    def test_the_callers_settings_arrive_but_never_the_database(self, nodes):
        settings = {"RANKSNAP_DRAIN_SECONDS": "3", "RANKSNAP_DATABASE": "postgresql://secret"}
        settings["RANKSNAP_RECOVERY_KEY"] = "k" * 32
        seen = nodes.exec("n2", "env", env=settings).stdout.splitlines()
        assert {"RANKSNAP_DRAIN_SECONDS=3", "RANKSNAP_NODE=n2"} <= set(seen)
        assert not [
            line for line in seen if line.startswith(("RANKSNAP_DATABASE", "RANKSNAP_REC", "UCX_TLS"))
        ]

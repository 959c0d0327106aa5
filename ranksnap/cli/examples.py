"""The examples at the end of each command's help, by the command's path."""

_ID = "op-0123456789abcdef"
_CONTROLLER = (
    "ranksnap kubernetes controller --apiserver https://kubernetes.default.svc --credentials ./account"
)
_WEBHOOK = (
    "ranksnap kubernetes webhook --tls-certificate tls.crt --tls-key tls.key \\\n"
    "      --client-folder /var/lib/ranksnap/current --socket-folder /var/lib/ranksnap/node/socket"
)

EXAMPLES = {
    "": (
        "ranksnap up",
        "ranksnap run --job train --detach -- python train.py",
        "ranksnap checkpoint train --stop",
        "ranksnap restore train",
    ),
    "run": (
        "ranksnap run --job train --detach -- python train.py",
        "ranksnap run --job train --nodes 2 --include ./out -- torchrun train.py",
        "ranksnap run --job train --restore --checkpoint-on TERM --every 30m -- python train.py",
        "ranksnap run --job serve-2 --from serve -- python serve.py",
    ),
    "mpirun": ("ranksnap mpirun --job solve -- --host n1,n2 -np 2 ./solver",),
    "checkpoint": (
        "ranksnap checkpoint train --dry-run",
        "ranksnap checkpoint train --max-pause 30s",
        "ranksnap checkpoint train --stop --wait 5m",
        "ranksnap checkpoint train --include /scratch/train",
        "ranksnap checkpoint train --files-only",
    ),
    "restore": (
        "ranksnap restore train",
        f"ranksnap restore {_ID} --map n1=n3,n2=n4",
        "ranksnap restore serve --as serve-2 --port 8000=8002",
    ),
    "verify": ("ranksnap verify train", f"ranksnap verify {_ID} --map n1=n3,n2=n4"),
    "migrate": ("ranksnap migrate train --map n1=n3",),
    "drain": ("ranksnap drain n1 --dry-run", "ranksnap drain n1", "ranksnap drain n1 --to n9"),
    "cancel": (f"ranksnap cancel {_ID}",),
    "kill": ("ranksnap kill train", "ranksnap kill train --force    # when one of its nodes is gone"),
    "ls": ("ranksnap ls", "ranksnap ls train --operations"),
    "show": (
        f"ranksnap show {_ID}",
        f"ranksnap show {_ID} --html report.html",
        "ranksnap show train --at 2h",
    ),
    "logs": (
        "ranksnap logs train",
        "ranksnap logs train -f",
        f"ranksnap logs {_ID}    # CRIU's, of a step that failed",
    ),
    "rm": (f"ranksnap rm {_ID}",),
    "export": (
        "ranksnap export train train.rsnap",
        f"ranksnap export {_ID} - | ssh other sudo ranksnap import - --owner alice",
        f"ranksnap export {_ID} s3://archive/ranksnap --keys /etc/ranksnap/archive.keys",
    ),
    "import": (
        "ranksnap import train.rsnap --owner alice",
        f"ranksnap import s3://archive/ranksnap/exports/{_ID} --owner alice --as old-train",
    ),
    "pin": (f"ranksnap pin {_ID} --label 'best loss'",),
    "unpin": (f"ranksnap unpin {_ID}",),
    "retention": ("ranksnap retention set train --keep-last 3", "ranksnap retention run --dry-run"),
    "retention set": (
        "ranksnap retention set train --keep-last 3",
        "ranksnap retention set --default --keep-for 7d",
    ),
    "retention unset": ("ranksnap retention unset train",),
    "retention ls": ("ranksnap retention ls",),
    "retention run": ("ranksnap retention run train --dry-run",),
    "recover": ("ranksnap recover", "ranksnap recover --yes", f"ranksnap recover --yes --ignore {_ID}"),
    "up": ("ranksnap up", "RANKSNAP_STORE=/mnt/checkpoints ranksnap up"),
    "down": ("ranksnap down",),
    "server": (
        "RANKSNAP_CONFIG=server.toml ranksnap server",
        "ranksnap server --listen 0.0.0.0:7480 --tls-certificate api.pem",
    ),
    "agent": ("ranksnap agent", "RANKSNAP_TEMPORAL=head:7233 RANKSNAP_STORE=s3://saved ranksnap agent"),
    "setup": (
        "ranksnap setup",
        "ranksnap setup --cuda-checkpoint ./cuda-checkpoint",
        "ranksnap setup --bundle ./bundle    # for nodes with no compiler",
        "ranksnap setup --offline ranksnap.tar.gz    # for a cluster with no internet",
        "ranksnap setup --portable /opt/ranksnap-portable    # to mount into containers",
    ),
    "doctor": (
        "ranksnap doctor",
        "ranksnap doctor --cluster",
        "ranksnap doctor --rootfs ./image",
        "ranksnap doctor --trial n1,n2",
    ),
    "settings": ("ranksnap settings", "RANKSNAP_CONFIG=ranksnap.toml ranksnap settings --json"),
    "completion": (
        'eval "$(ranksnap completion bash)"    # in ~/.bashrc',
        "ranksnap completion fish > ~/.config/fish/completions/ranksnap.fish",
    ),
    "audit": ("ranksnap audit --job train", "ranksnap audit --type step_failed --since 2h --csv"),
    "audit locks": ("ranksnap audit locks --held",),
    "audit rollbacks": ("ranksnap audit rollbacks --job train",),
    "audit lineage": ("ranksnap audit lineage train",),
    "audit bandwidth": ("ranksnap audit bandwidth --csv",),
    "audit verify": ("ranksnap audit verify",),
    "audit rebuild": ("ranksnap audit rebuild",),
    "token": ("ranksnap token create scheduler --role operator", "ranksnap token ls"),
    "token create": (
        "ranksnap token create scheduler --role operator",
        "ranksnap token create alices-laptop --role operator --owner alice --expires 30d",
    ),
    "token ls": ("ranksnap token ls",),
    "token revoke": ("ranksnap token revoke scheduler",),
    "keys": ("ranksnap keys add /etc/ranksnap/keys", "ranksnap keys rotate"),
    "keys add": ("ranksnap keys add /etc/ranksnap/keys",),
    "keys ls": ("ranksnap keys ls",),
    "keys rotate": ("ranksnap keys rotate    # once every server and node has the new key",),
    "kubernetes": (_CONTROLLER, _WEBHOOK),
    "kubernetes controller": (_CONTROLLER,),
    "kubernetes webhook": (_WEBHOOK,),
    "lab": ("ranksnap lab up --nodes 4", "ranksnap lab exec n1 -- hostname", "ranksnap lab down"),
    "lab up": ("ranksnap lab up --nodes 4", "ranksnap lab up --rdma", "ranksnap lab up --kubernetes"),
    "lab exec": ("ranksnap lab exec n1 -- ranksnap run --job demo --detach -- sleep 600",),
    "lab down": ("ranksnap lab down",),
}

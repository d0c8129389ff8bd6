"""A real Slurm of one node, from Debian's `slurmctld`, `slurmd`, `slurm-client` and `munge`.

Slurm is told to bind to loopback, but JAX's coordinator listens on every address. So all of it runs
in a network namespace whose only interface is loopback. It has its own process ids too, so nothing can outlive it.
"""

import contextlib
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

_PROGRAMS = "munged", "slurmctld", "slurmd", "sbatch", "srun", "unshare", "nsenter", "ip", "ss"
_NAMESPACES = "--net", "--pid", "--mount", "--uts"

_CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=60
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
MailProg=/bin/true
MessageTimeout=90
KillWait=120
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
GresTypes=gpu
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=32 RealMemory=256000 Gres=gpu:4
PartitionName=main Nodes=localhost Default=YES State=UP
"""

# Without a second address, glibc takes the machine for one with no IPv4, and Slurm cannot look up any name.
_START = """
set -e
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo
munged --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=munged.pid --log-file=munged.log \
    --seed-file=munged.seed
slurmctld -D &
slurmd -D &
wait
"""


class Cluster:
    def __init__(self, folder, keeper):
        self.folder, self._keeper = folder, keeper

    def run(self, *command, check=True, **environment):
        """Runs a command on the cluster's node, and gives its standard output."""
        spaces = f"/proc/{self._keeper.pid}/ns"
        enter = ["nsenter", f"--net={spaces}/net", f"--uts={spaces}/uts", f"--mount={spaces}/mnt"]
        enter += [f"--pid={spaces}/pid_for_children", f"--wd={self.folder}"]
        result = subprocess.run(
            [*enter, *map(str, command)],
            env=_environment(self.folder) | environment,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert not (check and result.returncode), result.stderr
        return result.stdout

    def job(self, name):
        """The fields of `scontrol show job`, such as JobState and Restarts."""
        return dict(re.findall(r"(\w+)=(\S+)", self.run("scontrol", "show", "job", name)))

    def wait_until(self, condition, seconds=900):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self._keeper.poll() is None and time.monotonic() < deadline, self.logs()
            time.sleep(1)

    def logs(self):
        paths = sorted([*self.folder.glob("*.log"), *self.folder.glob("*.out")])
        return "\n".join(f"{path.name}:\n{path.read_text()[-3000:]}" for path in paths)


@contextlib.contextmanager
def started(folder):
    """Starts the daemons with their files in `folder`, and ends them and all their jobs afterwards."""
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        pytest.skip(
            f"Slurm needs {', '.join(missing)}: apt-get install slurmctld slurmd slurm-client iproute2"
        )
    if os.geteuid() or subprocess.run(["unshare", *_NAMESPACES, "--fork", "true"]).returncode:
        pytest.skip("keeping Slurm to loopback needs root, with the right to make namespaces")
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
    # Slurm counts a GPU by its device file. Empty files let a script that asks for one run as it is.
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    for number in range(4):
        (folder / f"gpu{number}").touch()
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)

    command = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc", "bash", "-c", _START]
    with (folder / "start.log").open("w") as log:
        keeper = subprocess.Popen(command, cwd=folder, env=_environment(folder), stdout=log, stderr=log)
    try:
        cluster = Cluster(folder, keeper)
        cluster.wait_until(Path(folder, "slurmd.pid").exists, seconds=120)
        cluster.wait_until(lambda: "idle" in cluster.run("sinfo", check=False), seconds=120)
        yield cluster
    finally:
        keeper.kill()
        keeper.wait()


def _environment(folder):
    """A cluster that the tests themselves run under is hidden. Programs in the folder's `bin` come first."""
    inherited = {
        name: x for name, x in os.environ.items() if not name.startswith(("SLURM", "SBATCH", "SRUN"))
    }
    return inherited | {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
    }

"""A sandbox's slurmdbd, and the MariaDB server that stores its data."""

import getpass
import re
import socket
from pathlib import Path
from secrets import token_hex

from slurm_miso.install.changes import File

PACKAGES = {
    "slurmdbd": "slurmdbd slurm-wlm-mysql-plugin",
    "mariadbd": "mariadb-server",
    "mariadb-install-db": "mariadb-server",
    "sacctmgr": "slurm-client",
}


class Database:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._data = directory / "mariadb"
        self._settings = directory / "mariadb.cnf"
        self._dbd_conf = directory / "slurmdbd.conf"

    def files(self, munge_socket: Path, dbd_port: int, sql_port: int) -> dict[Path, File]:
        """Other users of the machine can reach the port, so the one account has a password."""
        user, password, here = getpass.getuser(), token_hex(16), self._directory
        start = [
            f"CREATE USER slurm@'127.0.0.1' IDENTIFIED BY '{password}';",
            "GRANT ALL ON slurm.* TO slurm@'127.0.0.1';",
        ]
        server = [
            *("[mariadbd]", f"user={user}", f"datadir={self._data}", f"socket={here}/mariadb.sock"),
            *(f"pid-file={here}/mariadb.pid", "bind-address=127.0.0.1", f"port={sql_port}", "skip-name-resolve"),
            # The data is deleted with the sandbox, so there is no need to flush it to disk.
            *("innodb-flush-log-at-trx-commit=0", "innodb-flush-method=nosync", "innodb-log-file-size=16M"),
            *("innodb-file-per-table=0", "sync-frm=0"),
            f"tmpdir={here}",  # at startup MariaDB deletes all temporary tables in tmpdir, even other servers'
        ]
        dbd = [
            *("DbdHost=localhost", "DbdAddr=127.0.0.1", f"DbdPort={dbd_port}", f"SlurmUser={user}"),
            *(f"AuthInfo=socket={munge_socket}", "CommunicationParameters=NoInAddrAny"),
            *(f"PidFile={here}/slurmdbd.pid", f"LogFile={here}/log/slurmdbd.log"),
            *("StorageType=accounting_storage/mysql", "StorageHost=127.0.0.1", f"StoragePort={sql_port}"),
            *("StorageUser=slurm", f"StoragePass={password}", "StorageLoc=slurm"),
        ]
        texts = {self._settings: server, here / "mariadb.sql": start, self._dbd_conf: dbd}
        return {path: File("\n".join(lines) + "\n", 0o600) for path, lines in texts.items()}

    @staticmethod
    def slurm_lines(munge_socket: Path, dbd_port: int) -> list[str]:
        return [
            *("AccountingStorageType=accounting_storage/slurmdbd", "AccountingStorageHost=127.0.0.1"),
            *(f"AccountingStoragePort={dbd_port}", f"AccountingStoragePass={munge_socket}"),
            *("AccountingStorageEnforce=associations,limits,qos", "PriorityType=priority/multifactor"),
            *("PriorityWeightAge=1000", "PriorityWeightFairshare=10000"),
        ]

    def creation_options(self) -> list[str]:
        return [f"--defaults-file={self._settings}", "--skip-test-db"]

    def server_options(self) -> list[str]:
        return [f"--defaults-file={self._settings}", f"--init-file={self._directory}/mariadb.sql"]

    def listens(self, key: str) -> bool:
        """Whether the port that slurmdbd.conf has under this key is open."""
        port = int(re.findall(rf"(?m)^{key}=(\d+)", self._dbd_conf.read_text())[0])
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

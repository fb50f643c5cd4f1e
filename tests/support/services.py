"""Real servers and outside programs for the tests, as a pytest plugin.

`.ci/install-tools` installs them; a fixture skips when its tool is absent. Each server is also a plain
context manager, which the benchmarks use. Servers listen on 127.0.0.1 only, on free ports.
"""

import base64
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import fsspec
import pytest

from support import TESTS
from support.markers import NO_MOUNTS

TOOLS = Path(os.environ.get("IMGPARQUET_TOOLS", TESTS.parent / ".tools")).resolve()
MINIO = TOOLS / "minio/bin/minio"
HADOOP_JARS = TOOLS / "hadoop/jars"
AZURITE = TOOLS / "azurite/node_modules/.bin/azurite-blob"
GCS_PYTHON = TOOLS / "gcs/bin/python"
LOOPBACK = "127.0.0.1"
STARTUP_SECONDS = 180

# Set on import, so that every child process inherits it and nothing looks beyond this machine.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    SPARK_LOCAL_IP=LOOPBACK,
    SPARK_LOCAL_HOSTNAME="localhost",
    NO_ALBUMENTATIONS_UPDATE="1",
    WANDB_MODE="disabled",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)


@dataclass(frozen=True)
class Place:
    """A folder on some filesystem."""

    url: str
    storage_options: dict = field(default_factory=dict)

    def join(self, name):
        return f"{self.url}/{name}"

    @property
    def fs(self):
        # These drivers cache listings, which would hide what the code under test has written.
        uncached = {"use_listings_cache": False} if self.url.startswith(("s3://", "az://", "gs://")) else {}
        return fsspec.url_to_fs(self.url, **uncached, **self.storage_options)[0]

    @property
    def path(self):
        return self.fs._strip_protocol(self.url)

    def new_folder(self):
        folder = Place(self.join(uuid.uuid4().hex[:12]), dict(self.storage_options))
        folder.fs.makedirs(folder.path, exist_ok=True)
        return folder


@dataclass(frozen=True)
class Cluster:
    address: str
    worker_pids: list


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def accepts_connections(port):
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0


@contextmanager
def running(command, log, *, until, env=None):
    """Run a server in the folder of its log, from when `until()` holds to the end of the block."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=log.parent,
            env=os.environ | (env or {}),
        )
    try:
        deadline = time.monotonic() + STARTUP_SECONDS
        while not until():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{log.stem} did not start. Its log ends:\n{log.read_text()[-3000:]}")
            time.sleep(0.1)
        yield process
    finally:
        process.kill()  # its data is thrown away, so a clean shutdown would only cost time
        process.wait()


def logged(log, text):
    return lambda: text in log.read_text(errors="replace")


@contextmanager
def minio_server(folder):
    """Run MinIO in `folder`, and give the `Place` of an empty bucket."""
    address = f"{LOOPBACK}:{free_port()}"
    key, secret = "imgparquet", secrets.token_hex(16)
    env = {
        "MINIO_ROOT_USER": key,
        "MINIO_ROOT_PASSWORD": secret,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [MINIO, "server", "data", "--address", address, "--certs-dir", "certs"]
    log = folder / "minio.log"
    with running(command, log, until=logged(log, "API:"), env=env):
        bucket = Place("s3://bucket", {"endpoint_url": f"http://{address}", "key": key, "secret": secret})
        bucket.fs.makedirs(bucket.path, exist_ok=True)
        yield bucket


@contextmanager
def azurite_server(folder):
    """Run Microsoft's emulator of Azure Blob Storage, and give the `Place` of an empty container."""
    port, key = free_port(), base64.b64encode(secrets.token_bytes(32)).decode()
    command = [AZURITE, "--blobHost", LOOPBACK, "--blobPort", str(port), "--inMemoryPersistence", "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    env = {"AZURITE_ACCOUNTS": f"imgparquet:{key}"}
    with running(command, folder / "azurite.log", until=lambda: accepts_connections(port), env=env):
        connection = (
            f"AccountName=imgparquet;AccountKey={key};BlobEndpoint=http://{LOOPBACK}:{port}/imgparquet"
        )
        container = Place("az://container", {"connection_string": connection})
        container.fs.mkdir(container.path)
        yield container


@contextmanager
def gcs_server(folder):
    """Run an emulator of Google Cloud Storage, which ignores preconditions, and give the `Place` of a bucket."""
    port = free_port()
    command = [GCS_PYTHON, "-m", "gcp_storage_emulator", "start", "--host", LOOPBACK, "--port", str(port)]
    command += ["--in-memory", "--default-bucket", "bucket"]
    with running(command, folder / "gcs.log", until=lambda: accepts_connections(port)):
        options = {"token": "anon", "project": "imgparquet", "endpoint_url": f"http://{LOOPBACK}:{port}"}
        yield Place("gs://bucket", options)


@contextmanager
def mounted(command, point, env=None):
    """Run a FUSE program in the foreground until the block ends, and give the `Place` that it mounts."""
    point.mkdir()
    try:
        with running([*command, point], point.with_suffix(".log"), until=point.is_mount, env=env):
            yield Place(str(point))
    finally:
        # Lazily, since a failed test may still hold a file.
        subprocess.run(["fusermount3", "-u", "-z", "-q", point], check=False)


def rclone_mount(folder, bucket):
    """Mount a `Place` on MinIO, with rclone's default settings."""
    options = bucket.storage_options
    env = {
        "RCLONE_CONFIG": str(folder / "rclone.conf"),
        "RCLONE_CACHE_DIR": str(folder / "cache"),
        "RCLONE_S3_PROVIDER": "Minio",
        "RCLONE_S3_ENV_AUTH": "false",
        "RCLONE_S3_ENDPOINT": options["endpoint_url"],
        "RCLONE_S3_ACCESS_KEY_ID": options["key"],
        "RCLONE_S3_SECRET_ACCESS_KEY": options["secret"],
        "AWS_CA_BUNDLE": "",  # rclone cannot start with one
    }
    return mounted(["rclone", "mount", f":s3:{bucket.path}"], folder / "rclone", env)


@contextmanager
def exfat_mount(folder):
    """Mount an empty exFAT disk, which ignores letter case and has no hard links. This needs root."""
    image = folder / "exfat.img"
    with image.open("wb") as file:
        file.truncate(2**28)
    subprocess.run(["mkfs.exfat", image], check=True, capture_output=True)
    device = subprocess.check_output(["losetup", "--find", "--show", image], text=True).strip()
    try:
        with mounted(["mount.exfat-fuse", "-d", device], folder / "exfat") as place:
            yield place
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)


def write_hadoop_settings(folder, url):
    for webapp in ("hdfs", "datanode", "static"):
        (folder / "conf/webapps" / webapp).mkdir(parents=True)
    any_port = f"{LOOPBACK}:0"
    files = {
        "core-site.xml": {"fs.defaultFS": url, "hadoop.tmp.dir": folder / "data"},
        "hdfs-site.xml": {
            "dfs.replication": 1,
            "dfs.permissions.enabled": "false",
            "dfs.webhdfs.enabled": "false",
            "dfs.datanode.hostname": LOOPBACK,
            "dfs.namenode.http-address": any_port,
            "dfs.datanode.address": any_port,
            "dfs.datanode.http.address": any_port,
            "dfs.datanode.ipc.address": any_port,
            # Each open file reserves a whole block of disk, 128 MB by default.
            "dfs.blocksize": 16 * 2**20,
        },
    }
    for name, settings in files.items():
        entries = (f"<property><name>{k}</name><value>{v}</value></property>" for k, v in settings.items())
        (folder / "conf" / name).write_text(f"<configuration>{''.join(entries)}</configuration>")
    (folder / "conf/log4j.properties").write_text(
        "log4j.rootLogger=INFO,console\n"
        "log4j.appender.console=org.apache.log4j.ConsoleAppender\n"
        "log4j.appender.console.layout=org.apache.log4j.SimpleLayout\n"
    )


@contextmanager
def hdfs_server(folder):
    """Run a NameNode and a DataNode in `folder`, and give the `Place` of their root."""
    port = free_port()
    url = f"hdfs://{LOOPBACK}:{port}"
    write_hadoop_settings(folder, url)
    java = ["java", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-cp", f"conf:{HADOOP_JARS}/*"]
    namenode = [*java, "org.apache.hadoop.hdfs.server.namenode.NameNode"]
    datanode = [*java, "org.apache.hadoop.hdfs.server.datanode.DataNode"]
    subprocess.run([*namenode, "-format", "-force", "-nonInteractive"], cwd=folder, check=True)
    datanode_log = folder / "datanode.log"
    with (
        running(namenode, folder / "namenode.log", until=lambda: accepts_connections(port)),
        running(datanode, datanode_log, until=logged(datanode_log, "Successfully sent block report")),
    ):
        yield Place(url)


@contextmanager
def dask_processes(folder, *, workers=2):
    """Run `dask scheduler` and `dask worker` processes in `folder`, and give their `Cluster`.

    Workers have no nanny, so one that is killed stays dead. They can import the modules of `tests/`.
    """
    port = free_port()
    address = f"tcp://{LOOPBACK}:{port}"
    dask = [sys.executable, "-m", "dask"]
    # Dask serves its health checks on this address even without a dashboard.
    private = ["--host", LOOPBACK, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
    scheduler = [*dask, "scheduler", *private, "--port", str(port)]
    worker = [*dask, "worker", address, *private, "--no-nanny", "--nthreads", "1", "--local-directory", "."]
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))}
    with ExitStack() as stack:

        def start(command, name, ready):
            log = folder / f"{name}.log"
            return stack.enter_context(running(command, log, until=logged(log, ready), env=env)).pid

        start(scheduler, "scheduler", "Scheduler at")
        yield Cluster(address, [start(worker, f"worker-{n}", "Registered to") for n in range(workers)])


def require(tool):
    """Return the path of an installed file or of a program on PATH, or skip the test."""
    found = tool if isinstance(tool, Path) and tool.exists() else shutil.which(tool)
    if not found:
        pytest.skip(f"{tool} is absent: run .ci/install-tools")
    return str(found)


def require_fuse(program):
    require(program)
    require("fusermount3")
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip(NO_MOUNTS)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    pytest.importorskip("s3fs")
    require(MINIO)
    with minio_server(tmp_path_factory.mktemp("minio")) as bucket:
        yield bucket


@pytest.fixture(scope="session")
def hdfs(tmp_path_factory):
    pytest.importorskip("hdfs_native")
    require("java")
    require(HADOOP_JARS)
    with hdfs_server(tmp_path_factory.mktemp("hdfs")) as root:
        yield root


@pytest.fixture(scope="session")
def azure(tmp_path_factory):
    pytest.importorskip("adlfs")
    require(AZURITE)
    with azurite_server(tmp_path_factory.mktemp("azure")) as container:
        yield container


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    pytest.importorskip("gcsfs")
    require(GCS_PYTHON)
    with gcs_server(tmp_path_factory.mktemp("gcs")) as bucket:
        yield bucket


@pytest.fixture(scope="session")
def rclone(tmp_path_factory, minio):
    require_fuse("rclone")
    with rclone_mount(tmp_path_factory.mktemp("mount"), minio.new_folder()) as place:
        yield place


@pytest.fixture(scope="session")
def exfat(tmp_path_factory):
    require_fuse("mount.exfat-fuse")
    if not os.access("/dev/loop-control", os.W_OK):
        pytest.skip(NO_MOUNTS)
    with exfat_mount(tmp_path_factory.mktemp("mount")) as place:
        yield place


@pytest.fixture(scope="session")
def dask_cluster(tmp_path_factory):
    """The address of a shared cluster. A test that kills workers starts its own with `dask_processes`."""
    with dask_processes(tmp_path_factory.mktemp("dask")) as cluster:
        yield cluster.address


@pytest.fixture(scope="session")
def petastorm_python():
    """An interpreter that has the real Petastorm and Spark."""
    require("java")
    python = require(TOOLS / "petastorm/bin/python")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", python)
        yield python


@pytest.fixture(scope="session")
def vision_python():
    """An interpreter that has torchvision, timm and pytest, and imports imgparquet from this checkout."""
    python = require(TOOLS / "vision/bin/python")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(TESTS.parent))
        yield python


@pytest.fixture(scope="session")
def datasets_python(tmp_path_factory):
    """An interpreter that has Hugging Face `datasets`, with a cache of its own."""
    python = require(TOOLS / "datasets/bin/python")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("huggingface")))
        yield python


@pytest.fixture(scope="session")
def img2dataset_python():
    return require(TOOLS / "img2dataset/bin/python")


@pytest.fixture(scope="session")
def chromium():
    return require("chromium")


@pytest.fixture
def local_place(tmp_path_factory):
    return Place(str(tmp_path_factory.mktemp("place")))


@pytest.fixture
def s3_place(minio):
    return minio.new_folder()


@pytest.fixture
def hdfs_place(hdfs):
    return hdfs.new_folder()


@pytest.fixture(params=["local", "s3", "hdfs"])
def place(request):
    """An empty folder on each kind of storage in turn."""
    return request.getfixturevalue(f"{request.param}_place")


@pytest.fixture(params=["local", "s3", "hdfs", "azure", "gcs", "rclone", "exfat"])
def any_place(request):
    """Like `place`, with the emulators and the mounts as well."""
    return request.getfixturevalue(
        {"local": "local_place", "s3": "minio"}.get(request.param, request.param)
    ).new_folder()

"""An object store on loopback, which pe_jax and Orbax treat as they do Google Cloud Storage.

It is moto's S3 server. pe_jax has one path for every bucket. Orbax has one for gs:// alone, so `connect` has it take
that path for s3:// too, with TensorStore's S3 driver in the place of its GCS one.
"""

import contextlib
import io
import logging
import os
import threading
import time

import fsspec
from etils.epath import backend

_SECRET, _REGION = "testing", "us-east-1"


class Store:
    """The server. It answers after `delay` seconds, and with an HTTP error while `fails(method, path)` holds."""

    def __init__(self):
        from moto.server import create_backend_app

        self.app, self._turn = create_backend_app("s3"), threading.Lock()
        self.fails, self.delay = lambda method, path: False, 0

    def __call__(self, environ, respond):
        from werkzeug.wsgi import get_input_stream

        body = get_input_stream(
            environ
        ).read()  # as in a real store, an upload that is cut short leaves nothing
        time.sleep(self.delay)
        if self.fails(environ["REQUEST_METHOD"], environ["PATH_INFO"]):
            respond("429 Too Many Requests", [("Content-Length", "0")])
            return []
        with self._turn:
            return list(self.app(environ | {"wsgi.input": io.BytesIO(body)}, respond))


@contextlib.contextmanager
def served(patch):
    """Starts the server, and points this process and its children at it and at nothing else."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3", "TENSORSTORE_S3"))]:
        patch.delenv(name)
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": _SECRET,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_DEFAULT_REGION": _REGION,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
        "EPATH_USE_TF": "0",
        "no_proxy": "127.0.0.1",
        "NO_PROXY": "127.0.0.1",
    }.items():
        patch.setenv(name, value)
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, store := Store(), threaded=True)
    patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    connect(patch.setattr)
    try:
        yield store
    finally:
        server.shutdown()
        backend.fsspec_backend._get_filesystem.cache_clear()  # which holds a client of this server


def connect(set_attribute=setattr):
    from orbax.checkpoint._src.path import gcs_utils
    from orbax.checkpoint._src.serialization import tensorstore_utils

    from pe_jax.runs import lock

    endpoint = os.environ["AWS_ENDPOINT_URL"]
    assert endpoint.startswith("http://127.0.0.1:")
    fsspec.config.conf["s3"] = {"endpoint_url": endpoint, "key": _SECRET, "secret": _SECRET}

    def kvstore(path):
        bucket, _, key = os.fspath(path).removeprefix("s3://").partition("/")
        where = {"driver": "s3", "endpoint": endpoint, "aws_region": _REGION, "bucket": bucket, "path": key}
        return where | {"aws_credentials": {"type": "environment"}, "use_conditional_write": True}

    normalize = tensorstore_utils._normalize_path
    set_attribute(gcs_utils, "_GCS_PATH_PREFIX", ("s3://",))
    set_attribute(gcs_utils, "get_kvstore_for_gcs", kvstore)
    set_attribute(tensorstore_utils, "_use_gcs_driver", lambda path: path.startswith("s3://"))
    set_attribute(tensorstore_utils, "_normalize_path", lambda path: normalize(path).replace("s3:/", "s3://"))
    set_attribute(lock, "_LEASE_SECONDS", 3.0)

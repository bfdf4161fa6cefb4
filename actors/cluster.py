"""Join the Ray cluster that we were submitted to, or start a private one."""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

# Ray puts the current folder on its workers' path. It must be ours, or a user's trees.py would shadow our trees/.
PACKAGES = Path(__file__).parent.parent


@contextmanager
def ray_session() -> Iterator[None]:
    """Ray reads some of its environment as it is imported, so import it only inside this."""
    namespace = f"arborl-{secrets.token_hex(4)}"
    with ExitStack() as stack:
        with ExitStack() as starting:
            options = {}
            if "RAY_ADDRESS" not in os.environ:
                home = stack.enter_context(
                    tempfile.TemporaryDirectory(prefix="arborl-", dir="/tmp", ignore_cleanup_errors=True)
                )
                starting.enter_context(_private(home))
                # Ray starts a worker for each CPU that it is told of. Our actors claim none.
                options = {"address": "local", "num_cpus": 6, "include_dashboard": False, "_temp_dir": home}
            import ray

            with chdir(PACKAGES):
                ray.init(namespace=namespace, log_to_driver=False, logging_level=logging.ERROR, **options)  # type: ignore[arg-type]
            stack.callback(ray.shutdown)
        yield


@contextmanager
def _private(home: str) -> Iterator[None]:
    """A Ray started in here listens on loopback, asks for a token, and contacts nobody.

    Even with its statistics off, Ray asks the clouds' metadata addresses who hosts it, unless its home
    folder holds the file that `ray up` writes. So its processes get a home of their own.
    """
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    own_home, os.environ["HOME"] = str(Path.home()), home
    try:
        yield
    finally:
        os.environ["HOME"] = own_home

"""A MobileWorld server in a Docker container that the pool starts, restarts and replaces: `docker://IMAGE`."""

import asyncio
import os
from collections.abc import Callable
from contextlib import closing, suppress

import docker
from docker.errors import DockerException, NotFound

from worlds.devices.device import DeviceFault
from worlds.devices.settings import ContainerSettings


class Container:
    """Its name is the same at every start of a run, so it takes the place of one that a killed start left."""

    def __init__(self, image: str, name: str, settings: ContainerSettings) -> None:
        self._image, self._name, self._settings = image, name, settings
        self._address = str(settings.address or "127.0.0.1")
        self._turn = asyncio.Lock()

    async def replace(self) -> str:
        """Returns the server's URL, as `restart` does. The server may still be booting."""
        return await self._with_docker(self._replace)

    async def restart(self) -> str:
        return await self._with_docker(self._restart)

    async def remove(self) -> None:
        with suppress(DeviceFault):
            await self._with_docker(self._remove)

    def _replace(self, client: docker.DockerClient) -> str:
        self._remove(client)
        client.containers.run(
            self._image,
            name=self._name,
            detach=True,
            ports={f"{self._settings.port}/tcp": (self._address, 0)},
            network=self._settings.network,
            privileged=self._settings.privileged,
            environment={name: os.environ[name] for name in self._settings.env if name in os.environ},
        )
        return self._url(client)

    def _restart(self, client: docker.DockerClient) -> str:
        client.api.restart(self._name, timeout=0)
        return self._url(client)

    def _remove(self, client: docker.DockerClient) -> str:
        with suppress(NotFound):
            client.api.remove_container(self._name, force=True, v=True)
        return ""

    def _url(self, client: docker.DockerClient) -> str:
        if not (published := client.api.port(self._name, self._settings.port)):
            raise DeviceFault(f"a container of {self._image} has stopped, or has no network to publish a port on")
        host = f"[{self._address}]" if ":" in self._address else self._address
        return f"http://{host}:{published[0]['HostPort']}"

    async def _with_docker(self, work: Callable[[docker.DockerClient], str]) -> str:
        def run() -> str:
            with closing(docker.from_env(timeout=300)) as client:
                return work(client)

        async def in_turn() -> str:
            async with self._turn:
                return await asyncio.to_thread(run)

        try:  # a thread cannot be cancelled, and `remove` must not overtake one that is making the container
            return await asyncio.shield(in_turn())
        except (DockerException, OSError) as error:
            raise DeviceFault(f"Docker failed with {self._image}: {error}") from error

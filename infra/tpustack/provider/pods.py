"""Opens a slice's workers to the hooks. Imported late: a run with nothing to do never loads the SSH libraries."""

from tpustack.capacity.health import require_alive
from tpustack.config.fields import format_duration
from tpustack.core.errors import TpustackError
from tpustack.core.pod import PodInfo
from tpustack.core.progress import Progress
from tpustack.gcp.context import Cloud
from tpustack.gcp.tpu import TpuApi
from tpustack.hooks.connection import KeyRefusedError
from tpustack.hooks.pod import Pod, WorkersError


def watched_pod(cloud: Cloud, info: PodInfo, private_key: str, progress: Progress) -> Pod:
    pod = Pod(info, private_key, cloud.route, cloud.timing, progress)
    api = TpuApi(cloud, progress)
    pod.require_alive = lambda: require_alive(api, info)
    return pod


def wait_for_ssh(cloud: Cloud, info: PodInfo, private_key: str, progress: Progress) -> None:
    with watched_pod(cloud, info, private_key, progress) as pod:
        try:
            pod.connect()
        except WorkersError as error:
            if any(isinstance(cause, KeyRefusedError) for cause in error.errors.values()):
                cause = "OS Login ignores keys in metadata: set network.os_login to true, and see `tpustack doctor`"
            else:
                cause = f"Check network.access ({info.access}) and the firewall with `tpustack doctor`"
            raise TpustackError(
                f"{error}\nGave up after {format_duration(cloud.timing.ssh)}. {cause}. "
                "The TPU exists and bills: `pulumi up` tries again, and `pulumi destroy` frees it."
            ) from None

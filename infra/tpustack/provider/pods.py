"""Opens a slice's workers to the hooks. Imported late: a run with nothing to do never loads the SSH libraries."""

from tpustack.cloud.context import Cloud
from tpustack.cloud.pod import PodInfo
from tpustack.cloud.tpu import TpuApi
from tpustack.config.fields import format_duration
from tpustack.errors import TpustackError
from tpustack.hooks.link import KeyRefusedError
from tpustack.hooks.pod import Pod, WorkersError
from tpustack.progress import Progress
from tpustack.slices.health import require_alive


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

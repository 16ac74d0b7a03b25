import cuda_plugin
from gpu import no_violations  # noqa: F401

cuda_plugin.register()

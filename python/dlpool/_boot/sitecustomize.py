"""Python imports this at start-up under `dlpool run`. It removes its own traces first."""

import contextlib
import importlib
import marshal
import os
import sys

*_settings, _path = marshal.loads(bytes.fromhex(os.environ.pop("DLPOOL_RUN")))
sys.path.remove(os.path.dirname(__file__))
if _path is not None:
    os.environ["PYTHONPATH"] = _path
else:
    del os.environ["PYTHONPATH"]

importlib.import_module("dlpool._run").start(*_settings)

# The environment may have a module of this name, which this one has hidden.
_self = sys.modules.pop(__name__)
try:
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(__name__)
finally:
    sys.modules.setdefault(__name__, _self)

"""`python -m zoo_core` runs the `zoo` command, for launchers such as `accelerate launch -m`."""

from zoo_core.registry import load_application_function

load_application_function("main")()

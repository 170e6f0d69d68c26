"""The core of glioma-zoo: everything that a plugin may import. Users import `zoo`."""

import os

# Enables transparent huge pages in torch on Linux, which reads it at its first allocation.
# Without them, page faults take a fifth of a prediction's time.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

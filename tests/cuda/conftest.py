import os

from tests.cuda.stub import VARIABLE

collect_ignore_glob = [] if VARIABLE in os.environ else ["test_*.py"]  # `make test-cuda` runs them.

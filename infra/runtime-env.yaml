# `--working-dir .` puts only the root on the path, so an installed vidray would run in place of this one.
env_vars:
  PYTHONPATH: platform:pipelines:serving:jobs

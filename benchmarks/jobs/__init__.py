"""One file a job. Its docstring is its method, which docs/benchmarks.md shows, and its `JOB` is a `Job`."""

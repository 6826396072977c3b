"""Work on dask.distributed. Workers fill the shared cache, and the driver, which is the process
that the user started, reads their results from there."""

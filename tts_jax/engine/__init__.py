"""`run` and `sweep`: plan blocks of runs, advance them in chunks, and record.

study       the two entry points
options     steps, seeds, record and axes, checked
costs       a thinner record, and a warning, where metrics are dear
groups      settings sorted by structure, with their numbers stacked
programs    what one run computes: start, advance, measure, finish
tracing     a function as a jaxpr that caches can recognise
jaxprs      fingerprints and sizes of jaxprs
rounding    float32 constants in the user's code
dataflow    a jaxpr as a graph, with its calls written out
digits      which values of a step can do with float32
single      a step with those values in float32
backends    a jaxpr as a function of many runs: fused or scan
scan        the scan back end
threefry    `jax.random`'s primitives, in a form that XLA vectorises on a CPU
products    inner products, likewise
unrolling   several steps in each pass of scan's loop, for accelerators
runs        the compiled programs, called for some settings and seeds
trial       a short run that holds a GPU kernel against scan
sharing     the parts of a state that settings have in common
blocks      a group cut into blocks
legs        one block, run in stretches after which it can be put down
workers     blocks on threads and local devices, with progress and Ctrl-C
remote      blocks on an executor
parcels     settings as bytes for another process
ledger      where legs are handed in
tables      finished blocks, gathered into the arrays of a result
checkpoint  legs in a file
identity    what tells one study from another
provenance  the settings and versions that a result carries
"""

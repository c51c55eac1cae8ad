"""Starting and watching the processes of a job.

job, spec, verdict         `ccl run` on one node, its options, and its report of a failure
nodes, rendezvous          how the launchers of several nodes meet, and then act as one
output, console            where the ranks' output goes
spawn, worker, shipping    `ccl.spawn`: the caller's side, a rank's side, and their pickles
processes, loop, signals   starting and ending ranks, for both launchers
variables, cores, absence  a rank's environment and cores, and its exit before init
"""

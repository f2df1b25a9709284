"""Every decision of a service, as a state machine: events in, actions out. No I/O, no clock, no threads.

scheduler    the events, and the verdict on each fault and timeout
dispatcher   which request goes to which worker
routing      which devices a request may run on
queue        what waits: in turn by client, bounded, with expiry
versions     the version that serves, the one that is loading, and those that are finishing
pool         one version's workers on one device: starting, promoting, replacing, sleeping
budget       dividing a limit among them
state        requests and workers, and their states
actions      what the supervisor is told to do
"""

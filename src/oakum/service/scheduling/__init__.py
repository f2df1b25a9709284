"""Every decision of a service, as a state machine: events in, actions out. No I/O, no clock, no threads.

scheduler    the events
verdicts     timeouts, and who is guilty or a suspect when a worker is lost
dispatcher   moves requests between the queue and the workers
placement    which worker takes a request, and what each holds
routing      which devices a request may run on
queue        what waits: in turn by client, bounded, with expiry
versions     the version that serves, the one that is loading, and those that are finishing
pool         one version's workers on one device: starting, promoting, replacing, sleeping
budget       dividing a limit among them
state        requests and workers, and their states
actions      what the supervisor is told to do
"""

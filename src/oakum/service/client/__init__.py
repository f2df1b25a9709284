"""A process's end of a service. ``Service``, its forks and ``connect`` differ only in their origin.

service, remote   what users hold: Service, and what connect returns
view              the ways to call
handle            ties a session's life to those
session           this process's requests, and the thread that reads their answers
origin            where a session's connection comes from
connection        one channel to one supervisor
request, stream   waiting for an outcome
deliveries        the threads that complete futures
"""

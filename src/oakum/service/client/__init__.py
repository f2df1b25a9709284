"""A process's end of a service. ``Service``, its forks and ``connect`` differ only in their origin.

service, remote   what users hold: Service, and what connect returns
client, calls     views, waiting, restarting, closing and health; the ways to call
awaiting, mapping acall; map
annotations       their types
handle            ties a session's life to those
session           this process's requests: sending them, and waiting for them
reader            the thread that reads answers, and replaces a connection that has gone
origin            where a session's connection comes from
connection        one channel to one supervisor
request, stream   waiting for an outcome
deliveries        the threads that complete futures
"""

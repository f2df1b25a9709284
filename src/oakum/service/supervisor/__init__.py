"""The supervisor: a loop that tells the scheduler what has happened, and does what it says.

main        its process
supervisor  the clock, and the actions
loop        waiting on descriptors
clients     each client's channel: its requests in, and their answers out
access      who may become a client
workers     starting workers, and hearing what they say
process     one worker's channel, pipes and board
assignments the requests that one worker has been sent
stacks      where a late request was
templates   each version's templates and shared weights
reporting   the status page
"""

"""What passes between a caller and a worker. Each frame is one datagram: a header, then a parcel.

A link has two sockets. Requests go down the *line*. The caller holds both of its ends, so it can take back a
request that the worker has not read. The reply to a DIRECT request comes up the line, to the thread that is
waiting for it, which saves waking a second thread. Other replies come up the *return*, and credits go
down it.
"""

import struct

LARGEST = 1 << 16
LONGEST_METHOD = 255

# Ticket, timeout in nanoseconds or 0, flags, and the length of the method's name, which follows.
REQUEST = struct.Struct("<QqBB")
DIRECT = 1
STREAM = 2

# Ticket and kind.
REPLY = struct.Struct("<QB")
RESULT = 0
ERROR = 1
DIVERT = 2  # Out of memory, and the policy sends it to the CPU.
ITEM = 3
END = 4
NOTE = 5  # Output, a log record or an event, ahead of the reply that it belongs with.

# Ticket, and how many more items the stream may send. 0 closes it.
CREDIT = struct.Struct("<QI")
STREAM_WINDOW = 8

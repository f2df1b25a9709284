"""Carries values between the caller and its workers.

    value ── Outbox.pack ──> parcel (bytes, for a socket) ── Inbox.borrow or Inbox.take ──> value
                  └────────> a block of the sender's memfd ───────────┘

A small value's parcel is its pickle. A large value lies in a block, and its parcel only says where. Each
sender has one sparse memfd, which it hands to its readers once, so no descriptor travels with a message.
Blocks are reused, because touching new pages costs several times as much as the copy.
"""

from oakum.service.transport.blocks import INLINE, size_of
from oakum.service.transport.inbox import Inbox
from oakum.service.transport.outbox import Outbox
from oakum.service.transport.pickling import dumps

__all__ = ["INLINE", "Inbox", "Outbox", "dumps", "size_of"]

"""Carries messages and values between a service's processes.

    value ── Outbox.pack ──> parcel, in a message on a Channel ── Inbox.borrow or Inbox.take ──> value
                  └────────> a block of the sender's arena ─────────────┘

A small value's parcel is its pickle. A large value lies in a block, and its parcel only says where. An arena
is one sparse memfd, whose descriptor travels with each such message. Blocks are reused, because touching new
pages costs several times as much as the copy.
"""

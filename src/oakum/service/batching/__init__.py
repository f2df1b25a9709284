"""``batched``: the part of batching that is the model's own, and is the same outside a service.

decorator   the options, and a call as a batch of one
merging     which requests share a batch, and their arguments as lists
results     one entry for each request
"""

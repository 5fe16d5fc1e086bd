"""Running many `generate` calls as one decode tree.

tree       which prefixes exist (no torch)
searches   greedy, sampled and beam searches walking the tree (no torch)
choice     from logits to each search's candidate tokens
rows       the forward pass, one cache row per prefix: any architecture
packed     the forward pass, one copy of each key and value: full-attention decoders
lockstep   the loop that joins them
exactness  what the tree cannot do exactly
engine     batches, memory, and plain `generate` for the rest
"""

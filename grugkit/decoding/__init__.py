"""Running many `generate` calls as decode trees. The first five modules know nothing of torch.

tree       which prefixes exist
rules      what each job asks for, as arrays
searches   greedy, sampled and beam searches walking the trees
slots      which keys and values each row sees
schedule   which prompts are in the batch

parcel     a step's arrays, uploaded together
noise      the randomness of sampling
choice     from logits to the tokens on offer
attention  attending to a pool of keys and values
states     the state of recurrent layers
runner     what a forward pass must offer
pool       the forward pass with one copy of each key and value
rows       the forward pass with a cache row for each prefix, for the models that cannot use the pool
kernels    the kernels that a forward pass uses
survey     which forward pass suits a model, and what it costs
batch      the loop that joins all these

exactness  what the tree cannot do exactly
hardware   devices and their free memory
engine     running out of memory, and plain `generate` for the rest
"""

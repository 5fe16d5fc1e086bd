"""Running many `generate` calls at once, so that the tokens which they share are computed once.

A *job* is one `generate` call. It has one *sequence*, or one for each beam. The jobs of one prompt form a *tree*,
which branches where two sequences choose different tokens. Sequences with the same tokens so far share one *row* of the
forward call.

Read `engine`, then `batch`, then `kv_cache`, which ends in the model's forward call.

engine           sends jobs to the trees, or to plain `generate`; recovers when memory runs out
fallback         which jobs the trees cannot decode exactly
batched_generate those jobs, through `generate` in batches
batch            the decode loop
scheduler        which prompts are in the batch
tree             the rows, and the tokens that lead to each
searches         greedy, sampled and beam search on those rows
sampling_params  every job's parameters, as arrays
sampler          from logits to each sequence's top-k tokens
constraints      what a thinking budget or a schema allows each sequence
noise            the random numbers of sampling

runner           the interface of a forward pass
probe            which runner suits a model
self_check       whether a runner gives the model's own logits
memory           how much of a device the batch may fill
kv_cache         the runner that holds each token's keys and values once
slots            which of the KV cache's keys and values each row sees
attention        attention over the KV cache
states           the state of recurrent layers
prefixes         those states at the ends of shared prefixes
cache_rows       the runner for other decoders, with a cache row for each row
seq2seq          the runners for encoder-decoders
transfer         uploading a step's arrays together
kernels          which kernels a forward call uses
hardware         devices and their free memory
"""

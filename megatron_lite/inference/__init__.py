"""Using a trained model in one process: loading it, generating text, and scoring text.

loaded.py      `api.load`, and the module that it gives
trained.py     opens a checkpoint or a Hugging Face model
logits.py      the forward pass, from ids to logits
cache.py       the key-value (KV) cache
batching.py    reading prompts of uneven length into one cache
packing.py     fp16 copies of weights that lose nothing, for quicker steps on a CPU
sampling.py    greedy decoding, temperature, top-k, top-p and min-p
generation.py  the loop that joins those five
prompts.py     from texts and conversations to ids
decoding.py    from a stream of ids to a stream of text
chat.py        a conversation
console.py     generation and conversations on standard input and output
streams.py     the tokens to score, and scoring.py their loss
tasks.py       lm-eval's tasks, and harness.py the model as lm-eval sees it
eval_tasks.py  those tasks during a run
"""

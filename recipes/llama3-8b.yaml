# Pretrains Llama 3 8B from scratch on 32 GPUs. Submit it with llama3-8b.sbatch, and set the corpus:
#   data.train='corpus/*.jsonl'
# The tokenizer is gated, so run `hf auth login` first, or use any other tokenizer with a
# vocabulary of up to 128,256 tokens.
run_dir: runs/llama3-8b
device: cuda
model:
  family: llama
  num_layers: 32
  hidden_size: 4096
  ffn_hidden_size: 14336
  num_attention_heads: 32
  num_query_groups: 8           # GQA: key and value heads
  seq_length: 8192
  vocab_size: 128256
  rotary_base: 500000
  tie_embeddings: false
data:
  tokenizer: meta-llama/Meta-Llama-3-8B
  train: ???
  packing: true                 # with document masking
  whole_documents: false
train: {train_iters: 250000, global_batch_size: 512, micro_batch_size: 1}
optimizer: {lr: 3e-4, min_lr: 3e-5, betas: [0.9, 0.95], weight_decay: 0.1}
scheduler: {lr_decay_style: cosine, lr_warmup_iters: 2000}
parallel: {tp: 2, sequence_parallel: true}
hooks:
  mixed_precision: {dtype: bf16}
  checkpoint: {every: 1000, keep: 5}
  export: {}

# Pretrains Llama 3 70B from scratch on 128 GPUs, with tensor parallelism and an interleaved
# pipeline. Submit it with llama3-70b.sbatch, and set data.train to your corpus.
base: llama3-8b
run_dir: runs/llama3-70b
model: {num_layers: 80, hidden_size: 8192, ffn_hidden_size: 28672, num_attention_heads: 64}
optimizer: {lr: 1.5e-4, min_lr: 1.5e-5}
parallel: {tp: 8, pp: 4, vpp: 5}

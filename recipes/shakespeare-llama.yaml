# Like shakespeare-gpt, but with a Llama of the same size. Pass it the Tiny Shakespeare text:
#   megatron-hooks train shakespeare-llama data.train=tinyshakespeare.txt
base: shakespeare-gpt.yaml
model:
  family: llama
  ffn_hidden_size: 344

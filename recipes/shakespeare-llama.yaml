# The setting of shakespeare-gpt, with a Llama of the same size. Give it the text:
#   megatron-hooks train shakespeare-llama data.train=tinyshakespeare.txt
base: shakespeare-gpt.yaml
model:
  family: llama
  ffn_hidden_size: 344
